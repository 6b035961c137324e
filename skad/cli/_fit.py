"""`skad fit`."""

from argparse import Namespace

import skad
from skad.cli._files import check_output, normal_images, save_detector, subfolders
from skad.cli._parser import MODELS


def run(args: Namespace) -> None:
    detector = getattr(skad, MODELS[args.model])(verbose=int(not args.quiet))
    detector.set_params(**args.params)
    paths = normal_images(args.folder, args.all_normal or args.group_by_subfolder)
    check_output(args.output, paths)
    detector.fit(paths, groups=subfolders(paths, args.folder) if args.group_by_subfolder else None)
    save_detector(detector, args.output)
    if not args.quiet:
        print(
            f"Fitted {type(detector).__name__} on {len(paths):,} images, with a threshold of "
            f"{detector.threshold_:.4g}. Wrote {args.output!r}."
        )
