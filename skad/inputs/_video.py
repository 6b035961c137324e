"""The frames of video files, decoded as they are needed.

One pass over a file's packets, which decodes nothing, finds the frames and their order. A frame
is then reached from the keyframe before it, or from the last one read if that is nearer.
"""

import bisect
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from skad._extras import import_extra
from skad.inputs._codecs import Opened

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

VIDEO_SUFFIXES = "3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ts webm wmv".split()  # noqa: SIM905

# FFmpeg goes by a file's contents, and a playlist would make it open whatever that names.
_LOCAL_ONLY = {
    "format_whitelist": "asf,avi,flv,matroska,mov,mpeg,mpegts",
    "protocol_whitelist": "none",
}
_DAMAGED = "it is damaged, or made from a frame that is"
_NOT_SHOWN = -1  # in place of a frame's index
_MAY_REPEAT = ("mpeg4", "vp8")  # codecs in which a packet may leave the picture as it was
_MOST_B_FRAMES = 16  # in a row, that are held in memory
_DURATION_SLACK = 0.25  # seconds
# The EXIF orientation for: whether axes are swapped, then x is reversed, then y is.
_ORIENTATIONS = {
    (False, False, False): 1,
    (False, True, False): 2,
    (False, True, True): 3,
    (False, False, True): 4,
    (True, False, False): 5,
    (True, True, False): 6,
    (True, True, True): 7,
    (True, False, True): 8,
}


@dataclass(frozen=True, slots=True)
class Frame:
    """One frame of a video file, not yet decoded. A list of frames is an `X` like any other.

    Frames come from `list_frames`.

    Attributes
    ----------
    path : str
        The video file.
    index : int
        The frame's place in the video, from 0.
    time : float
        Seconds from the first frame.
    """

    path: str
    index: int
    time: float
    _video: _Video = field(repr=False, compare=False)


def list_frames(video: str | os.PathLike[str]) -> list[Frame]:
    """List the frames of a video, in the order in which detectors score them.

    Nothing is decoded. If the file is truncated or cannot be opened, a last frame stands for all
    that is lost, so that it is an error later and not a gap. Needs the `video` extra.

    Parameters
    ----------
    video : str or path-like
        A local file.

    Returns
    -------
    list of Frame
    """
    path = os.fspath(video)
    opened = _Video(path)
    return [Frame(path, index, time, opened) for index, time in enumerate(opened.times.tolist())]


def is_video(item: object) -> bool:
    """Whether `item` is a path that is named as a video."""
    if not isinstance(item, str | os.PathLike):
        return False
    suffix = os.path.splitext(item)[1]
    return suffix[1:].lower() in VIDEO_SUFFIXES


def real_path(frame: Frame) -> str:
    """The same for all frames of one file, however it was named."""
    return frame._video.path


def open_frame(frame: Frame) -> Opened:
    """The frame's size is its video's, so that a survey of many frames decodes only one."""
    video = frame._video
    if frame.index >= video.n_frames:
        raise ValueError(video.fault)
    if video.layout is None:
        video.layout = _layout_of(_decode(video, frame.index))
    height, width, pixel_format, orientation = video.layout

    def read() -> np.ndarray:
        picture = _decode(video, frame.index)
        pixels = picture.to_ndarray(format=pixel_format, height=height, width=width, threads=1)
        return np.asarray(pixels)

    channels = 3 if pixel_format == "rgb24" else 1
    white = 65535 if pixel_format == "gray16le" else 255
    return Opened((height, width), channels, white, False, read, lambda _: orientation)


class _Layout(NamedTuple):
    height: int
    width: int
    pixel_format: str  # that frames are converted to
    orientation: int  # as in EXIF


class _Keyframe(NamedTuple):
    packet: int  # its place among the packets
    pts: int | None
    dts: int | None
    size: int  # in bytes


class _Video:
    """Where the frames of a file are. It holds nothing open, so it can be pickled."""

    def __init__(self, path: str) -> None:
        av = import_extra("av", "video")
        self.path = os.path.realpath(path)
        self.layout: _Layout | None = None
        self.fault: str | None = None  # why frames are missing at the end
        self.n_frames = 0
        self.times = np.zeros(1)
        try:
            if os.path.getsize(self.path) == 0:
                raise ValueError("it is empty")
            with _open_stream(self.path) as (container, stream):
                self._scan(container, stream)
        except av.FFmpegError:
            self.fault = "it is truncated, damaged or in a format that skad cannot read"
        except (OSError, ValueError) as error:
            self.fault = getattr(error, "strerror", None) or str(error)

    def _scan(self, container: InputContainer, stream: VideoStream) -> None:
        self.keyframes: list[_Keyframe] = []
        stamps: list[int] = []
        are_shown: list[bool] = []
        next_stamp, end, is_cut = 0, 0.0, False
        for packet in container.demux():
            if not packet.size:
                continue
            if packet.pts is not None:  # of any stream, since sound may outlast the pictures
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index != stream.index:
                continue
            if packet.is_keyframe:
                self.keyframes.append(_Keyframe(len(stamps), packet.pts, packet.dts, packet.size))
            if self.keyframes:  # a recording may begin with frames whose keyframe it lacks
                stamps.append(next_stamp if packet.pts is None else packet.pts)
                are_shown.append(not packet.is_discard and stamps[-1] >= stamps[0])
                next_stamp = stamps[-1] + (packet.duration or 1)
                is_cut = packet.is_corrupt
        if is_cut:
            del stamps[-1], are_shown[-1]
        if not any(are_shown):
            raise ValueError("it has no frames")
        self._order(np.array(stamps), np.array(are_shown), float(stream.time_base))

        longest_gap = np.diff(self.times).max(initial=_DURATION_SLACK)
        ends_early = end + longest_gap < _stated_duration(container, stream)
        if is_cut or ends_early or _lists_missing_data(container, stream):
            self.fault = f"the file is truncated after {self.times[-1]:.2f} s"
            self.times = np.append(self.times, self.times[-1])

    def _order(self, stamps: np.ndarray, are_shown: np.ndarray, time_base: float) -> None:
        """Packets are stored in the order of decoding, which B-frames make another than theirs."""
        self.keyframes = [key for key in self.keyframes if key.packet < len(stamps)]
        key_stamps = stamps[[key.packet for key in self.keyframes]]
        if (np.diff(key_stamps) < 0).any():
            raise ValueError("its clock runs backwards, as in recordings that were joined")
        shown = np.flatnonzero(are_shown)
        in_order = shown[np.argsort(stamps[shown], kind="stable")]
        self.n_frames = len(in_order)
        self.times = (stamps[in_order] - stamps[in_order[0]]) * time_base
        self.indices = np.full(len(stamps), _NOT_SHOWN)  # each packet's frame
        self.indices[in_order] = np.arange(self.n_frames)
        # The first frame that each keyframe leads to. An edit list may hide the keyframe itself.
        own = self.indices[[key.packet for key in self.keyframes]]
        following = np.searchsorted(stamps[in_order], key_stamps)
        self.starts: list[int] = np.where(own == _NOT_SHOWN, following, own).tolist()


class _Decoder:
    """An open video, and the frame that it has reached. It is closed when it is dropped."""

    def __init__(self, video: _Video) -> None:
        # Not the video itself, which this would then keep alive.
        self.path, self.keyframes = video.path, video.keyframes
        self.indices, self.starts = video.indices, [*video.starts, video.n_frames]
        self.resources = ExitStack()
        weakref.finalize(self, self.resources.close)
        self._open()
        self.damaged = range(0)
        self.frames: Iterator[tuple[int, VideoFrame]] | None = None
        self.index = _NOT_SHOWN

    def read(self, index: int) -> VideoFrame:
        av = import_extra("av", "video")
        if index in self.damaged:  # or each of them would be decoded from the keyframe again
            raise ValueError(_DAMAGED)
        key = bisect.bisect_right(self.starts, index) - 1
        if self.frames is None or index < self.index or self.starts[key] > self.index + 1:
            self.frames = self._frames_from(key)
            self.index = _NOT_SHOWN
        try:
            while self.index < index:
                self.index, self.picture = next(self.frames)
        except (av.FFmpegError, StopIteration) as error:
            self.damaged = range(max(self.index + 1, self.starts[key]), self.starts[key + 1])
            self.frames = None
            raise ValueError(_DAMAGED) from error
        return self.picture

    def _open(self) -> None:
        self.resources.close()
        self.container, self.stream = self.resources.enter_context(_open_stream(self.path))
        codec = self.stream.codec_context
        # Or damage would be painted over, and scored. H.264 marks such frames as corrupt instead,
        # and in this mode would fail after a seek into an open GOP.
        if codec.codec.canonical_name != "h264":
            codec.options = {"err_detect": "explode"}
        codec.thread_type = "FRAME"
        codec.thread_count = min(torch.get_num_threads(), 8)  # each thread holds frames

    def _frames_from(self, key: int) -> Iterator[tuple[int, VideoFrame]]:
        keyframe = self.keyframes[key]
        # Not every container seeks exactly, so the keyframe is looked for from the one before.
        earlier = self.keyframes[max(key - 1, 0)]
        self.container.seek(earlier.dts or 0, stream=self.stream)
        packets = _packets_from(keyframe, self.container, self.stream)
        if packets is None:
            self._open()
            packets = _packets_from(keyframe, self.container, self.stream)
        pictures = _pictures(self.stream, packets or [], self.indices[keyframe.packet :])
        pictures = _until_damage(pictures)
        codec = self.stream.codec_context.codec.canonical_name
        if self.container.format.name == "avi" and codec in ("h264", "hevc"):
            return enumerate(pictures, self.starts[key])  # AVI does not state their order
        return _numbered(pictures, self.starts[key], may_repeat=codec in _MAY_REPEAT)


class _Decoders(threading.local):
    """Each thread keeps the video that it read last open, for as long as its frames exist."""

    def __init__(self) -> None:
        self.of: weakref.WeakKeyDictionary[_Video, _Decoder] = weakref.WeakKeyDictionary()


_decoders = _Decoders()


def _decode(video: _Video, index: int) -> VideoFrame:
    if video not in _decoders.of:
        _decoders.of.clear()
        _decoders.of[video] = _Decoder(video)
    return _decoders.of[video].read(index)


@contextmanager
def _open_stream(path: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    av = import_extra("av", "video")
    # FFmpeg gets an open file, and never a name that it could take for a URL.
    with open(path, "rb") as file, av.open(file, "r", container_options=_LOCAL_ONLY) as container:
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not streams or streams[0].codec_context is None:
            raise ValueError("it holds no video that skad can decode")
        yield container, streams[0]


def _stated_duration(container: InputContainer, stream: VideoStream) -> float:
    """Seconds, or 0 for containers whose figure is an estimate or may be set by an edit list."""
    if container.format.name == "avi":
        return float(stream.frames * stream.time_base)
    if container.format.name == "matroska,webm":
        return (container.duration or 0) / 1e6
    return 0


def _lists_missing_data(container: InputContainer, stream: VideoStream) -> bool:
    entries = stream.index_entries
    if len(entries) == 0 or container.size is None:
        return False
    return entries[-1].pos + entries[-1].size > container.size


def _packets_from(
    keyframe: _Keyframe, container: InputContainer, stream: VideoStream
) -> Iterator[Packet] | None:
    """None if the keyframe is not ahead."""
    packets = (packet for packet in container.demux(stream) if packet.size)
    for packet in packets:
        if packet.is_keyframe and (packet.pts, packet.size) == (keyframe.pts, keyframe.size):
            return itertools.chain([packet], packets)
    return None


def _pictures(
    stream: VideoStream, packets: Iterable[Packet], indices: np.ndarray
) -> Iterator[VideoFrame]:
    """Decode `packets`. Each picture's `pts` is its index."""
    for index, packet in zip(indices, packets, strict=False):
        packet.pts = int(index)  # unlike a timestamp, it is never missing or repeated
        yield from stream.decode(packet)
    yield from stream.decode(None)


def _until_damage(pictures: Iterator[VideoFrame]) -> Iterator[VideoFrame]:
    """B-frames are made from a later frame too, so they wait until that has proved sound."""
    av = import_extra("av", "video")
    waiting: list[VideoFrame] = []
    for picture in pictures:
        if picture.is_corrupt:
            return
        waiting.append(picture)
        if picture.pict_type != av.video.frame.PictureType.B or len(waiting) > _MOST_B_FRAMES:
            yield from waiting
            waiting.clear()
    yield from waiting


def _numbered(
    pictures: Iterator[VideoFrame], start: int, may_repeat: bool
) -> Iterator[tuple[int, VideoFrame]]:
    """The frames from `start` on, up to the first that the decoder leaves out."""
    index, previous = start, None
    for picture in pictures:
        if picture.pts is None or picture.pts < index:
            continue
        while may_repeat and previous is not None and index < picture.pts:
            yield index, previous
            index += 1
        if picture.pts > index:
            return
        yield index, picture
        index, previous = index + 1, picture


def _layout_of(picture: VideoFrame) -> _Layout:
    pixel_format = "rgb24"
    if picture.format.name.startswith("gray"):
        pixel_format = "gray16le" if picture.format.components[0].bits > 8 else "gray"
    orientation = 1
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        # A point (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        is_swapped = abs(b) > abs(a)
        x_factor, y_factor = (c, b) if is_swapped else (a, d)
        orientation = _ORIENTATIONS[is_swapped, x_factor < 0, y_factor < 0]
    return _Layout(picture.height, picture.width, pixel_format, orientation)
