"""From the folders of `skad fit` to the arguments of `fit`, with a value for each frame."""

import os
from argparse import Namespace
from dataclasses import dataclass
from typing import Self

import numpy as np

from skad.cli._files import Item, check_apart, list_files, list_normal, path_of, subfolders
from skad.inputs import open_input


@dataclass(frozen=True)
class TrainingSet:
    items: list[Item]
    is_anomaly: np.ndarray
    is_reviewed: np.ndarray
    groups: list[str] | None
    products: list[str] | None

    @classmethod
    def of(cls, args: Namespace, roi: str | None) -> Self:
        is_tree = args.all_normal or args.group_by_subfolder or args.product_by_subfolder
        roots = {"FOLDER": args.folder}
        files = {"FOLDER": list_normal(args.folder, is_tree)}
        for option, root in [
            ("--false-alarms", args.false_alarms),
            ("--anomalies", args.anomalies),
        ]:
            if root is not None:
                roots[option], files[option] = root, list_files(root)
        check_apart(files)

        items: list[Item] = []
        options: list[str] = []
        groups: list[str] = []
        products: list[str] = []
        for option, root in roots.items():
            own = open_input(_without(files[option], roi)).items
            paths = [path_of(item) for item in own]
            items += own
            options += [option] * len(own)
            groups += subfolders(paths, root, depth=2 if args.product_by_subfolder else 1)
            products += subfolders(paths, root)
        if args.product_by_subfolder:
            _check_products(items, options, products)
        return cls(
            items,
            is_anomaly=np.array(options) == "--anomalies",
            is_reviewed=np.array(options) == "--false-alarms",
            groups=groups if args.group_by_subfolder else None,
            products=products if args.product_by_subfolder else None,
        )


def _without(paths: list[str], roi: str | None) -> list[str]:
    """The region of interest may lie among the images."""
    if roi is None:
        return paths
    return [path for path in paths if os.path.realpath(path) != os.path.realpath(roi)]


def _check_products(items: list[Item], options: list[str], products: list[str]) -> None:
    """Each normal image needs a product. The anomalies need none."""
    known = {name for name, option in zip(products, options, strict=True) if option == "FOLDER"}
    known.discard(os.curdir)
    for item, option, product in zip(items, options, products, strict=True):
        if option != "--anomalies" and product not in known:
            raise ValueError(
                f"With --product-by-subfolder, each image of {option} must lie in a subfolder "
                f"that is named after its product, which {path_of(item)!r} does not."
            )
