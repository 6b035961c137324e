"""Callbacks that watch or disturb training."""

import numpy as np
import torch
from skorch.callbacks import Callback


class TrainingRows(Callback):
    """Records the (scaled) table rows that are trained on."""

    def __init__(self):
        self.seen = []

    def on_batch_end(self, net, batch, training, **kwargs):
        if training:
            self.seen.append(batch[1].cpu())

    def covers(self, detector, X):
        model = detector._model
        scaled = model.scorer.main_view.scaler(torch.from_numpy(X).to(model.device)).float().cpu()
        gaps = (scaled[:, None] - torch.cat(self.seen)).abs().amax(2)
        return np.asarray(gaps.amin(1) < 1e-5)


class Raise(Callback):
    def __init__(self, error, epoch):
        self.error, self.epoch = error, epoch

    def on_batch_end(self, net, **kwargs):
        if len(net.history) >= self.epoch:
            raise self.error
