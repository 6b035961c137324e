"""Learning `KnownAnomalies` from a few examples, and how far to trust it."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit
from torch import Tensor

from skad.scoring._known import Clues, KnownAnomalies, Probe


@dataclass(frozen=True, kw_only=True)
class ProbeFitting:
    """Fits a `Probe` by ridge regression on whitened clues, with both classes weighted equally.

    Parameters
    ----------
    n_candidates : int
        How many of each sample's candidates it learns from.
    n_highest : int
        As in `Probe`.
    n_hidden : int
        How many random ReLUs it adds, so that it can tell several kinds of anomaly.
    whitening_floor : float
        As a share of the mean variance.
    penalty : float
        With one anomaly. It falls with the square root of their number.
    jitter : float
        The noise that each anomaly gets once, in standard deviations, so that the weights do not
        give a lone one away.
    """

    n_candidates: int
    n_highest: int
    n_hidden: int
    whitening_floor: float
    penalty: float
    jitter: float

    def blank(self, normal: Tensor, generator: torch.Generator) -> Probe:
        """A probe without weights, for clues like the `normal` ones."""
        rows = normal[:, : self.n_candidates].flatten(0, 1)
        spread = rows.std(0, correction=0)
        hidden = None
        if self.n_hidden:
            width = rows.shape[1]
            hidden = torch.randn(width + 1, self.n_hidden, generator=generator, dtype=rows.dtype)
            hidden[:-1] *= width**-0.5
            hidden *= (4 * width / self.n_hidden) ** 0.5  # to count about as much as the clues
        return Probe(
            mean=rows.mean(0),
            scale=spread + 0.3 * spread.mean() + 1e-12,
            hidden=hidden,
            weight=rows.new_zeros(()),
            n_highest=self.n_highest,
            offset=0.0,
        )

    def weight(self, blank: Probe, normal: Tensor, anomalies: Tensor) -> Tensor:
        """The weights that tell the clues of `anomalies` from the `normal` ones."""
        negatives = blank.expand(normal[:, : self.n_candidates]).flatten(0, 1).float()
        positives = blank.expand(anomalies[:, : self.n_candidates]).flatten(0, 1).float()
        centre = negatives.mean(0)
        negatives, positives = negatives - centre, positives - centre

        # Whitening only shrinks the directions in which the normal clues vary.
        variances, axes = _principal_axes(negatives)
        floor = self.whitening_floor * variances.sum() / negatives.shape[1] + 1e-12
        shrinking = (floor / (variances + floor)).sqrt() - 1

        def whiten(rows: Tensor) -> Tensor:
            return rows + ((rows @ axes) * shrinking) @ axes.T

        negatives, positives = whiten(negatives), whiten(positives)
        unit = negatives.square().sum(1).mean() + 1e-12
        middle = positives.mean(0) / 2
        rows = torch.cat([(own - middle) / len(own) ** 0.5 for own in (positives, negatives)])
        targets = torch.cat([_constant(len(positives), 1), _constant(len(negatives), -1)])
        weight = _ridge(rows, targets, float(self.penalty / len(anomalies) ** 0.5 * unit))
        return whiten(weight[None])[0].to(blank.mean.dtype)


def _constant(length: int, sign: int) -> Tensor:
    return torch.full((length,), sign * length**-0.5, dtype=torch.float32, device="cpu")


def _principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The variances of centred `rows`, and their axes as columns."""
    if len(rows) >= rows.shape[1]:
        variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
        return variances.clamp(min=0), axes
    variances, weights = torch.linalg.eigh(rows @ rows.T / len(rows))
    return variances.clamp(min=0), F.normalize(rows.T @ weights, dim=0)


def _ridge(rows: Tensor, targets: Tensor, penalty: float) -> Tensor:
    is_wide = len(rows) < rows.shape[1]
    gram = rows @ rows.T if is_wide else rows.T @ rows
    gram.diagonal().add_(penalty)
    if is_wide:
        return rows.T @ torch.linalg.solve(gram, targets)
    return torch.linalg.solve(gram, rows.T @ targets)


@dataclass(frozen=True, kw_only=True)
class Probing:
    """Fits `KnownAnomalies` by cross-validation, which gives each sample's evidence as unseen.

    Parameters
    ----------
    known : KnownAnomalies
        Without probes.
    fittings : tuple of ProbeFitting
        For each of its clues.
    n_folds : int
    most_samples : int
        Of each class, that a probe learns from.
    usual_trust : float
        The power of a probe that a single example gets, in spreads of the normal scores.
    trust_prior : float
        How firmly the power is drawn towards that, against how the examples rank when left out.
    novel_share, novel_rise : float
        It allows for this many anomalies of new kinds for each known one, which score this many
        spreads above the normal samples.
    """

    known: KnownAnomalies
    fittings: tuple[ProbeFitting, ...]
    n_folds: int
    most_samples: int
    usual_trust: float
    trust_prior: float
    novel_share: float
    novel_rise: float

    def of(self, fittings: dict[Clues, ProbeFitting]) -> Probing:
        """The same, with a probe for each of these clues."""
        known = replace(self.known, clues=tuple(fittings))
        return replace(self, known=known, fittings=tuple(fittings.values()))

    def fit(
        self,
        clues: tuple[Tensor, ...],
        scores: np.ndarray,
        groups: np.ndarray,
        seed: int,
    ) -> tuple[KnownAnomalies, np.ndarray]:
        """Learn from the normal samples, which come first, and from the anomalies.

        Parameters
        ----------
        clues : tuple of Tensor
        scores : ndarray
            Without this part, of each sample as an unseen one.
        groups : ndarray
            Of the normal samples. Each stays in one fold.
        seed : int

        Returns
        -------
        known : KnownAnomalies
        factors : ndarray
            What it multiplies each sample's score by, had it not learned from that sample.
        """
        n_normal, rng = len(groups), np.random.default_rng(seed)
        n_anomalies = len(scores) - n_normal
        folds = np.r_[rng.permutation(groups.max() + 1)[groups], rng.permutation(n_anomalies)]
        probes, evidence = [], []
        for fitting, own in zip(self.fittings, clues, strict=True):
            probe, z = self._cross_validate(fitting, own, folds % self.n_folds, n_normal, seed)
            probes.append(probe)
            evidence.append(z)

        logarithms = np.log(scores.clip(min=1e-30))
        low, high = np.quantile(logarithms[:n_normal], [0.16, 0.84])
        spread = float(high - low) / 2 + 1e-3
        trusts = (self.usual_trust,) * len(probes)
        if n_anomalies > 1:
            counted = np.stack([self.known.counted(z).numpy() for z in evidence], axis=1)
            trusts = self._trusts(logarithms / spread, counted, n_normal)
        powers = tuple(trust * spread for trust in trusts)
        known = replace(self.known, probes=tuple(probes), powers=powers)
        factors = known.factor(evidence).numpy()
        if n_anomalies == 1:  # without which there would be no probe
            factors[-1] = np.median(factors[:-1])
        return known, factors

    def _cross_validate(
        self, fitting: ProbeFitting, clues: Tensor, folds: np.ndarray, n_normal: int, seed: int
    ) -> tuple[Probe, Tensor]:
        """The mean of the folds' probes, and each sample's evidence under its own fold's."""
        generator, rng = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
        clues = clues.nan_to_num(0, 0, 0)
        blank = fitting.blank(clues[:n_normal], generator)
        anomalies = clues[n_normal:]
        noise = torch.randn(anomalies.shape, generator=generator, dtype=clues.dtype)
        anomalies = anomalies + fitting.jitter * blank.scale * noise

        def some(is_usable: np.ndarray) -> np.ndarray:
            rows = np.flatnonzero(is_usable) if is_usable.any() else np.arange(len(is_usable))
            return rng.permutation(rows)[: self.most_samples]

        weights, values = [], torch.zeros(len(clues), dtype=clues.dtype)
        for fold in np.unique(folds):
            normal_rows, anomaly_rows = (
                some(folds[:n_normal] != fold),
                some(folds[n_normal:] != fold),
            )
            weight = fitting.weight(blank, clues[normal_rows], anomalies[anomaly_rows])
            weights.append(weight / (weight.norm() + 1e-30))  # on one scale with the others
            probe = replace(blank, weight=weights[-1])
            rows = torch.from_numpy(np.flatnonzero(folds == fold))
            values[rows] = torch.cat([probe(clues[piece]) for piece in rows.split(4096)])
        mean = float(values[:n_normal].mean())
        spread = float(values[:n_normal].std(correction=0)) + 1e-12
        weight = torch.stack(weights).mean(0) / spread
        return replace(blank, weight=weight, offset=mean / spread), (values - mean) / spread

    def _trusts(self, scores: np.ndarray, counted: np.ndarray, n_normal: int) -> tuple[float, ...]:
        """The powers under which the anomalies are likeliest to rank above the normal samples."""
        normal = np.arange(n_normal)[:: n_normal // 300 + 1]
        anomalies = np.arange(n_normal, len(scores))
        n_anomalies, anomalies = len(anomalies), anomalies[:: len(anomalies) // 200 + 1]

        n_novel = 1 + self.novel_share * n_anomalies

        def cost(trusts: tuple[float, ...]) -> float:
            boosts = counted @ trusts
            combined = scores + boosts
            # A new kind stands out without the probes, and looks normal to them.
            novel = np.median(scores[normal]) + self.novel_rise + boosts[normal][::5]
            misranked = n_anomalies * _misranked(combined[anomalies], combined[normal])
            misranked += n_novel * _misranked(novel, combined[normal])
            prior = sum((trust**0.5 - self.usual_trust**0.5) ** 2 for trust in trusts)
            return misranked + self.trust_prior * prior

        choices = [0.0, *(self.usual_trust * 2 ** np.arange(-2, 4.1, 0.5)).tolist()]
        return min(itertools.product(choices, repeat=counted.shape[1]), key=cost)


def _misranked(anomalies: np.ndarray, normal: np.ndarray) -> float:
    """A smooth share of the pairs in which the anomaly has the lower score."""
    return float(expit(-2 * (anomalies[:, None] - normal)).mean())
