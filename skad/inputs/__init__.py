"""From what users pass in to batches of numbers.

`open_input` tells tables from images. An `InputFormat` is what `fit` learns about them, and
`samples_in` reads any later input in that format.
"""

from skad.inputs._decode import UnreadableImageError, read_header
from skad.inputs._folders import list_images, list_one_folder
from skad.inputs._format import InputFormat
from skad.inputs._frames import is_frame
from skad.inputs._open import is_table, open_input
from skad.inputs._pictures import Pictures
from skad.inputs._read import samples_in
from skad.inputs._resize import resize
from skad.inputs._samples import (
    ArraySamples,
    Chained,
    Computed,
    Rows,
    Samples,
    Spool,
    Subset,
    TensorSamples,
    chunk_length,
    progress_bar,
    read_chunks,
)
from skad.inputs._schema import UNSEEN, Column, Schema
from skad.inputs._tables import (
    EncodedFrame,
    RawFrame,
    as_numbers,
    in_schema,
    refuse_sensor_windows,
    refuse_series,
)
from skad.inputs._values import ValueRange
from skad.inputs._video import Frame, is_video, list_frames

__all__ = [
    "UNSEEN",
    "ArraySamples",
    "Chained",
    "Column",
    "Computed",
    "EncodedFrame",
    "Frame",
    "InputFormat",
    "Pictures",
    "RawFrame",
    "Rows",
    "Samples",
    "Schema",
    "Spool",
    "Subset",
    "TensorSamples",
    "UnreadableImageError",
    "ValueRange",
    "as_numbers",
    "chunk_length",
    "in_schema",
    "is_frame",
    "is_table",
    "is_video",
    "list_frames",
    "list_images",
    "list_one_folder",
    "open_input",
    "progress_bar",
    "read_chunks",
    "read_header",
    "refuse_sensor_windows",
    "refuse_series",
    "resize",
    "samples_in",
]
