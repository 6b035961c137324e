"""From a batch of the input to its backbones' maps, within the region of interest."""

import copy
import os
from collections.abc import Callable, Container, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import joblib
import numpy as np
import torch
from sklearn.utils.validation import check_memory
from torch import Tensor, nn

from skad._parts import Part
from skad.features._backbones import for_bfloat16
from skad.features._roi import blank_outside
from skad.nn import Backbone

# The names of the features that belong to no view.
QUALITY, SUMMARY = "quality", "summary"

Maps = dict[str, list[Tensor]]  # of each backbone, from the finest to the coarsest


@dataclass(frozen=True)
class Extracted:
    """What features are made of.

    Attributes
    ----------
    samples : Tensor
        Rows `(n, columns)`, or images `(n, channels, height, width)` in the input's units.
    maps : dict of list of Tensor
        For each backbone's name, its feature maps.
    inside : Tensor or None
        Ones at the pixels in the region of interest.
    """

    samples: Tensor
    maps: Maps
    inside: Tensor | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Features(Part):
    """What a view reconstructs. This base class gives the samples as they are.

    Parameters
    ----------
    backbone : str, optional
        The name of the backbone whose maps it needs.
    """

    backbone: str | None = None

    def __call__(self, batch: Extracted) -> Tensor:
        """Vectors `(n, features)`, or maps `(n, features, height, width)`."""
        return batch.samples

    def maps_of(self, batch: Extracted) -> list[Tensor]:
        """The maps of its own backbone."""
        assert self.backbone is not None
        return batch.maps[self.backbone]


class Extractor(nn.Module):
    """Blanks what lies outside the region of interest, and runs the backbones.

    Parameters
    ----------
    backbones : dict of Backbone
    roi : ndarray, optional
        The region of interest as the user gave it, for masking heat maps at any size.
    inside : Tensor, optional
        The same at the working size.
    precision : {"auto", "float32", "bfloat16"}
    """

    def __init__(
        self,
        backbones: Mapping[str, Backbone],
        roi: np.ndarray | None = None,
        inside: Tensor | None = None,
        precision: str = "float32",
    ) -> None:
        super().__init__()
        self.backbones = dict(backbones)
        self.networks = nn.ModuleDict(backbones)  # so that `to` and an export find them
        self.roi = roi
        self.inside: Tensor | None
        self.register_buffer("inside", inside)
        self.precision = precision
        self._bfloat16_backbones: dict[str, Backbone] = {}
        self._store: Callable[..., dict[str, list[np.ndarray]]] | None = None

    @property
    def is_pretrained(self) -> bool:
        """Whether it has a backbone other than the edge filters."""
        return any(backbone.spec.is_pretrained for backbone in self.backbones.values())

    @property
    def in_bfloat16(self) -> bool:
        return bool(self._bfloat16_backbones)

    def use_bfloat16(self, wanted: bool) -> None:
        """Run the backbones from bfloat16 copies, or not. It must be on its device already."""
        originals = self.backbones if wanted else {}
        self._bfloat16_backbones = {name: for_bfloat16(own) for name, own in originals.items()}

    def copy(self) -> Extractor:
        """One that can move to another device. It is in float32, and has no cache."""
        return Extractor(copy.deepcopy(self.backbones), self.roi, self.inside, self.precision)

    def cache_in(self, memory: joblib.Memory | str | os.PathLike[str] | None) -> None:
        """Keep each image's maps in `memory`, or with None, stop doing so."""
        self._store = None
        if memory is None or not self.is_pretrained:
            return
        if isinstance(memory, os.PathLike):
            memory = os.fspath(memory)
        self._store = check_memory(memory).cache(_stored, ignore=["compute"], verbose=0)
        self._key = joblib.hash((identity_of(self.networks), self.in_bfloat16))

    def forward(self, samples: Tensor, needed: Container[str | None]) -> Extracted:
        """Run the `needed` backbones on a batch of the input."""
        if self.inside is not None:
            samples = blank_outside(samples, self.inside.to(samples.device))
        names = [name for name in self.backbones if name in needed]
        if self._store is None or not names:
            return Extracted(samples, self._run(samples, names), self.inside)
        # By image and not by batch, so that the folds of a search share them too.
        each = [self._cached(image[None]) for image in samples]
        maps = {}
        for name in names:
            layers = zip(*(own[name] for own in each), strict=True)
            maps[name] = [torch.cat(layer).to(samples.device) for layer in layers]
        return Extracted(samples, maps, self.inside)

    def extract(self, samples: Tensor, features: Mapping[str, Features]) -> dict[str, Tensor]:
        """Each of the named `features` of a batch of the input."""
        batch = self(samples, {part.backbone for part in features.values()})
        return {name: part(batch) for name, part in features.items()}

    def _run(self, images: Tensor, names: list[str]) -> Maps:
        if not names:
            return {}
        backbones = self._bfloat16_backbones or self.backbones
        dtype = torch.bfloat16 if self.in_bfloat16 else torch.float32
        with torch.autocast(images.device.type, dtype) if self.in_bfloat16 else nullcontext():
            return {name: [m.to(dtype) for m in backbones[name](images)] for name in names}

    def _cached(self, image: Tensor) -> Maps:
        dtype = torch.bfloat16 if self.in_bfloat16 else torch.float32
        stored_as = torch.int16 if self.in_bfloat16 else dtype  # NumPy has no bfloat16

        def compute() -> dict[str, list[np.ndarray]]:
            maps = self._run(image, list(self.backbones))
            return {n: [m.view(stored_as).numpy(force=True) for m in maps[n]] for n in maps}

        assert self._store is not None
        key = joblib.hash((self._key, image.float().contiguous().numpy(force=True)))
        arrays = self._store(key, compute)
        return {name: [torch.tensor(m).view(dtype) for m in arrays[name]] for name in arrays}


def _stored(key: str, compute: Callable[[], object]) -> object:
    """Makes `joblib.Memory` a store, which calls this again if an entry is damaged."""
    return compute()


def identity_of(module: nn.Module) -> str:
    """A hash of a module's classes, weights and plain attributes."""
    standard = vars(nn.Module())
    layers = []
    for name, layer in module.named_modules():
        attributes = {k: _plain(v) for k, v in vars(layer).items() if k not in standard}
        layers.append((name, type(layer).__qualname__, attributes))
    return joblib.hash((layers, _plain([*module.parameters(), *module.buffers()])))


def _plain(value: object) -> object:
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    if isinstance(value, dict):
        return _plain(list(value.items()))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return value
    # The text of an object with no `repr` of its own holds its address, so it matches no other.
    return repr(value)
