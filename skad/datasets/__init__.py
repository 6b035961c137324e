"""Loaders for labelled image sets on disk. Nothing is downloaded.

Each loader returns a `sklearn.utils.Bunch` with these fields:

- `X`: the images, or for image files, an array of their paths.
- `y`: +1 for a normal sample and -1 for an anomaly.
- `classes`: each sample's class.
- `class_names`: the classes of the whole data set, sorted.
- `groups`: each sample's group, or None.

`subset="train"` gives the normal samples to train on, `"test"` the samples to test on, and `"all"`
everything. They are shuffled, because `cv=3` does not stratify for an outlier detector.
`random_state` sets their order and never their side of the split.
"""

from skad.datasets._class_folders import load_class_folders
from skad.datasets._ham10000 import load_ham10000
from skad.datasets._mnist import load_mnist
from skad.datasets._mvtec import load_masks, load_mvtec

__all__ = ["load_class_folders", "load_ham10000", "load_masks", "load_mnist", "load_mvtec"]
