"""`skad export`."""

from argparse import Namespace

import skad
from skad.cli._files import check_output, load_detector


def run(args: Namespace) -> None:
    detector = load_detector(args.detector)
    check_output(args.output, [args.detector])
    size = (args.input_size,) * 2 if isinstance(args.input_size, int) else args.input_size
    skad.to_onnx(detector, args.output, input_size=size)
    print(f"Wrote {args.output!r}.")
