"""Which training samples belong together, and which score which: products, sources and folds."""

from skad.splitting._fingerprints import fingerprints, were_trained_on
from skad.splitting._folds import Split, Splitting
from skad.splitting._isolation import Isolation
from skad.splitting._look_alikes import LookAlikes, sketch
from skad.splitting._product_search import ProductSearch

__all__ = [
    "Isolation",
    "LookAlikes",
    "ProductSearch",
    "Split",
    "Splitting",
    "fingerprints",
    "sketch",
    "were_trained_on",
]
