"""`skad export`."""

from argparse import Namespace

import skad
from skad.cli._files import check_output, load_detector, normal_images


def run(args: Namespace) -> None:
    detector = load_detector(args.detector)
    images = None if args.quantize is None else normal_images(args.quantize, args.all_normal)
    check_output(args.output, [args.detector, *(images or [])])
    size = (args.input_size,) * 2 if isinstance(args.input_size, int) else args.input_size
    skad.to_onnx(detector, args.output, input_size=size, quantize=images)
    print(f"Wrote {args.output!r}.")
