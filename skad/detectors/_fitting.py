"""One fit, step by step: read, hold out, scale, train, measure."""

import copy
import functools
import hashlib
import operator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import joblib
import numpy as np
import torch
from sklearn.utils import check_random_state

from skad.detectors._features import Extractor
from skad.detectors._holdout import among, choose_holdout, fingerprints, holdout_size
from skad.detectors._model import Model, read_chunks
from skad.detectors._plan import Plan, chosen, epochs_and_batches, image_size, make_plan
from skad.detectors._pretrained import load_backbone
from skad.detectors._threshold import Reference
from skad.inputs import InputFormat, Pictures, Rows, Samples, Spool, Subset, ValueRange, samples_in
from skad.nn import Moments, Scaler, Scorer
from skad.training import (
    AutoencoderNet,
    Batches,
    Checkpoint,
    Feed,
    Schedule,
    Team,
    has_bfloat16,
    make_net,
    pick_device,
)

if TYPE_CHECKING:
    from skad.detectors._base import AutoencoderDetector

# These do not change what training computes, so a checkpoint holds whatever they are.
_NOT_TRAINING = {"checkpoint_dir", "device", "memory", "n_sigma", "tail", "verbose"}


class Fit:
    """Trains on `rows` of `source`, from scratch or from `previous`, which it leaves as it is.

    In a team, each process reads every `team.size`-th of the rows: its share.
    """

    def __init__(
        self, detector: "AutoencoderDetector", source: Any, rows: Rows, previous: Model | None
    ) -> None:
        self.detector, self.source, self.rows, self.previous = detector, source, rows, previous
        is_table = getattr(source, "ndim", 4) == 2 and detector.image_shape is None
        self.device = pick_device(detector.device, needs_float64=is_table, strict=True)
        self.team = Team.join(self.device)
        self.share = slice(self.team.rank, None, self.team.size)
        self.spools = ExitStack()
        if len(set(self.team.gather(len(rows)))) > 1:
            raise ValueError("Every process must be given the same X; each reads its own share.")
        if len(rows) < 2 * self.team.size:
            raise ValueError(
                f"Training needs at least {2 * self.team.size} normal samples, "
                f"but got {len(rows)} sample(s)."
            )

    def run(
        self, groups: np.ndarray | None, history: list[dict[str, Any]]
    ) -> tuple[Model, Reference, AutoencoderNet]:
        detector, previous = self.detector, self.previous
        fraction = chosen(detector.validation_fraction, 0 if detector.preset else "auto")
        if detector.false_alarm_rate and fraction == 0:
            raise ValueError("false_alarm_rate needs held-out samples: raise validation_fraction.")
        n_held_out = holdout_size(len(self.rows), fraction, detector.false_alarm_rate)
        with self.spools:
            form, samples, prints, digest = self._read()
            extractor, features = self._extract(form, samples)
            plan = detector._customise(make_plan(detector, features.shape))

            seed = self.team.gather(int(check_random_state(detector.random_state).randint(2**31)))[
                0
            ]
            checkpoint = self._checkpoint(seed, (digest, groups))
            seed = checkpoint.seed if checkpoint else seed
            known = previous.trained if previous else prints[:0]
            trained = among(prints, known)
            held_out = choose_holdout(n_held_out, trained, groups, np.random.default_rng(seed))

            scaler, network = self._starting_point(plan, form, features, held_out, seed)
            feed = Feed(features, scaler, self.device)
            net = self._train(network, plan, feed, held_out, seed, history, checkpoint)
            model = Model(
                form,
                network,
                Scorer(extractor.backbone if extractor else None, scaler, network, plan.rule),
                trained=np.sort(np.concatenate([known, prints[~held_out & ~trained]])),
                user_backbone=previous.user_backbone if previous else _module(detector.backbone),
                extractor=extractor,
            )
            return model, self._reference(model, features, held_out), net

    def _read(self) -> tuple[InputFormat, Samples, np.ndarray, list[str]]:
        """Pass once over the input. What is costly to read again is kept in a spool."""
        form = self.previous.form if self.previous else self._learn_format()
        samples = Subset(samples_in(self.source, form), self.rows[self.share])
        spool = self._spool() if samples.is_costly else None
        prints, ranges, digest = [], [], hashlib.sha256()
        for batch in self._chunks(samples, "Reading" if spool is not None else None):
            prints.append(fingerprints(batch))
            if not form.is_table:
                ranges.append(ValueRange.of(batch))
            if self.detector.checkpoint_dir is not None:
                digest.update(batch.movedim(1, -1).double().contiguous().numpy().data)
            if spool is not None:
                spool.append(batch)
        if ranges and not self.previous:
            shares = self.team.gather(functools.reduce(operator.or_, ranges))
            form = form.with_values(functools.reduce(operator.or_, shares))
        all_prints = self._interleave(np.concatenate(prints))
        return (
            form,
            samples if spool is None else spool,
            all_prints,
            self.team.gather(digest.hexdigest()),
        )

    def _learn_format(self) -> InputFormat:
        image_shape = self.detector.image_shape
        if isinstance(self.source, Pictures):
            mine = self.source.headers(self.rows[self.share], image_shape)
            form = InputFormat.of_headers(functools.reduce(operator.add, self.team.gather(mine)))
        else:
            form = InputFormat.of_array(self.source, image_shape)
        if not form.is_table:
            return replace(form, size=image_size(self.detector, form.shape[1:]))
        if self.detector.backbone is not None:
            raise ValueError("A backbone needs images. For flat images, pass image_shape.")
        return form

    def _extract(self, form: InputFormat, samples: Samples) -> tuple[Extractor | None, Samples]:
        detector = self.detector
        if self.previous:
            backbone = self.previous.scorer.backbone
        elif detector.backbone is not None:
            backbone = load_backbone(detector.backbone, detector.pooling, form)
        else:
            backbone = None
        if backbone is None:
            return None, samples
        backbone = copy.deepcopy(backbone).to(self.device)
        extractor = Extractor(backbone, detector.precision == "bfloat16", detector.memory)
        features = self._spool()
        for batch in self._chunks(samples, "Extracting features"):
            features.append(extractor(batch, self.device))
        return extractor, features

    def _starting_point(
        self, plan: Plan, form: InputFormat, features: Samples, held_out: np.ndarray, seed: int
    ) -> tuple[Scaler, Any]:
        if self.previous is None:
            scaler = self._fit_scaler(plan, form, features, np.flatnonzero(~held_out[self.share]))
            generator = torch.Generator().manual_seed(seed)
            network = self.detector._make_network(plan.architecture, generator)
        elif plan.architecture == self.previous.network.architecture:
            scaler, network = copy.deepcopy((self.previous.scorer.scaler, self.previous.network))
        else:
            raise ValueError(
                "warm_start cannot change the network: the parameters now ask for "
                f"{plan.architecture}, but it is {self.previous.network.architecture}."
            )
        return scaler.to(self.device), network.to(self.device)

    def _fit_scaler(self, plan: Plan, form: InputFormat, features: Samples, rows: Rows) -> Scaler:
        kind = plan.architecture.kind
        if kind == "pyramid" and plan.scaling == "bounded":
            assert form.values is not None
            ends = (torch.full(features.shape[:1], float(end)) for end in form.values.nominal)
            return Scaler.bounding(*ends).float()
        thin = 1
        if kind != "dense":  # a sample of the positions of a sample of the images is plenty
            rows = rows[:: max(1, len(rows) // (256 if kind == "pyramid" else 64))]
            positions = len(rows) * features.shape[1] * features.shape[2]
            thin = max(
                1,
                round((positions * features.shape[0] / 2**24) ** 0.5),
                round((positions / 2**18) ** 0.5),
            )
        parts = [
            Moments.of(batch if kind == "dense" else batch[..., ::thin, ::thin], plan.scaling)
            for batch in read_chunks(features, rows)
        ]
        shares = self.team.gather([functools.reduce(operator.add, parts)] if parts else [])
        moments = functools.reduce(operator.add, functools.reduce(operator.add, shares))
        if plan.scaling == "whitened":
            scaler = Scaler.whitening(moments, floor=0.05 if kind == "local" else 0.003)
        elif plan.scaling == "bounded":
            scaler = Scaler.bounding(moments.low, moments.high)
        else:
            scaler = Scaler.standardising(moments)
        # A table's scores must not depend on the batch to 1e-7, which takes float64.
        return scaler if form.is_table else scaler.float()

    def _train(
        self,
        network: Any,
        plan: Plan,
        feed: Feed,
        held_out: np.ndarray,
        seed: int,
        history: list[dict[str, Any]],
        checkpoint: Checkpoint | None,
    ) -> AutoencoderNet:
        detector, team, defaults = self.detector, self.team, plan.defaults
        epochs, n_batches = epochs_and_batches(detector, plan, int((~held_out).sum()))
        if any(held_out[rank :: team.size].all() for rank in range(team.size)):
            raise ValueError(f"There are too few samples for {team.size} processes.")
        # On a small dense network, the casts cost more than they save.
        worthwhile = has_bfloat16(self.device) and feed.example.numel() >= 256
        schedule = Schedule(
            epochs,
            batch_size=int(chosen(detector.batch_size, defaults.batch_size)),
            lr=float(chosen(detector.lr, defaults.lr)),
            anneal=detector.preset is None,
            bfloat16=detector.precision == "bfloat16"
            or (detector.precision == "auto" and worthwhile),
        )
        net = make_net(
            network,
            detector._make_loss(plan.objective),
            schedule,
            device=self.device,
            seed=seed,
            team=team,
            callbacks=detector.callbacks or (),
            checkpoint=checkpoint,
            history=history,
            verbose=detector.verbose,
        )
        mine = held_out[self.share]
        rows = np.flatnonzero(~mine)
        if team.size > 1:  # all must take the same number of steps, however few rows they have
            rows = np.resize(rows, max(len(rows), 2 * n_batches))
        noise = float(chosen(detector.noise, defaults.noise))
        train = Batches(feed, rows, n_batches, noise, seed)
        n_valid = -(-int(mine.sum()) // (2 * schedule.batch_size))
        valid = Batches(feed, np.flatnonzero(mine), n_valid) if held_out.any() else None
        net.train(train, valid, epochs - (checkpoint.n_epochs if checkpoint else 0))
        return net

    def _reference(self, model: Model, features: Samples, held_out: np.ndarray) -> Reference:
        reference = held_out if held_out.any() else ~held_out
        wanted = np.ones_like(reference) if self.detector.contamination else reference
        mine = np.full((len(features), 2), np.nan)
        rows = np.flatnonzero(wanted[self.share])
        mine[rows] = model.apply(lambda batch: model.measure(batch.to(self.device)), features, rows)
        errors, peaks = self._interleave(mine).T
        everything = errors.copy() if self.detector.contamination else None
        return Reference(errors[reference], peaks[reference], bool(held_out.any()), everything)

    def _checkpoint(self, seed: int, data: Any) -> Checkpoint | None:
        """Its file is named after all that decides the training, so no other fit can pick it up."""
        detector = self.detector
        if detector.checkpoint_dir is None:
            return None
        params = {
            k: v for k, v in detector.get_params(deep=False).items() if k not in _NOT_TRAINING
        }
        params["callbacks"] = [_describe(callback) for callback in detector.callbacks or ()]
        if isinstance(detector.random_state, np.random.RandomState):
            params["random_state"] = seed
        modules = [_module(params.pop("backbone")), self.previous and self.previous.network]
        weights = [[w.numpy(force=True) for w in m.state_dict().values()] for m in modules if m]
        name = joblib.hash(
            (type(detector).__name__, params, repr(detector.backbone), weights, data)
        )
        return Checkpoint(Path(detector.checkpoint_dir, f"{name}.pt"), seed, self.team)

    def _interleave(self, mine: np.ndarray) -> np.ndarray:
        """From a value for each row of this share to one for each of all the rows."""
        whole = np.empty((len(self.rows), *mine.shape[1:]), mine.dtype)
        for rank, share in enumerate(self.team.gather(mine)):
            whole[rank :: self.team.size] = share
        return whole

    def _chunks(self, samples: Samples, title: str | None) -> Any:
        shown = self.detector.verbose and self.team.rank == 0
        return read_chunks(samples, np.arange(len(samples)), title if shown else None)

    def _spool(self) -> Spool:
        return self.spools.enter_context(closing(Spool()))


def _module(backbone: Any) -> torch.nn.Module | None:
    return backbone if isinstance(backbone, torch.nn.Module) else None


def _describe(callback: Any) -> Any:
    """A callback's class and plain settings. Its files and connections cannot be hashed."""
    callback = callback[1] if isinstance(callback, tuple) else callback
    plain = str | int | float | list | tuple | type
    settings = {
        k: repr(v) for k, v in vars(callback).items() if isinstance(v, plain) and k[-1] != "_"
    }
    return type(callback).__name__, settings
