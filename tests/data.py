"""Seeded data whose anomalies only a trained network can find."""

import json

import numpy as np
import torch

from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector, VAEDetector

DETECTORS = [SparseCAEDetector, ACBAutoencoder, MultiHypothesisAE, CAEDetector, VAEDetector]
QUICK = {"max_epochs": 2, "random_state": 0}


def rows(n, seed=0, broken=False):
    """Six columns that follow from two. Broken rows have the same values, in other rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2)) @ np.array([[1, 1, 1, 0, -1, 2], [0, 1, -1, 1, 1, 0.5]])
    X += rng.normal(scale=0.05, size=X.shape)
    return rng.permuted(X, axis=0) if broken else X


def labelled_rows(n_normal=150, n_broken=30):
    """Shuffled rows, and which of them are anomalies."""
    order = np.random.default_rng(0).permutation(n_normal + n_broken)
    X = np.concatenate([rows(n_normal), rows(n_broken, seed=1, broken=True)])
    return X[order], order >= n_normal


def parts(n, size=(24, 24), seed=0, turned=False):
    """Colour images of horizontal waves; if turned, vertical ones with the same pixel values."""
    rng = np.random.default_rng(seed)
    y, x = np.meshgrid(*(np.linspace(0, 1, side) for side in size), indexing="ij")
    waves = np.sin(9 * (x if turned else y) + rng.uniform(0, 2 * np.pi, (n, 1, 1)))
    images = 120 + waves[..., None] * [70, 50, 30] + rng.normal(0, 4, (n, *size, 3))
    return images.round().astype(np.uint8)


def small_backbone():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.Sequential(
            torch.nn.Conv2d(3, 12, 4, stride=4), torch.nn.ReLU(), torch.nn.Conv2d(12, 16, 3)
        )


def timm_folder(folder, name):
    """A tiny timm model as the hub stores it. Its weights repeat, so that they compress well."""
    import safetensors.torch
    import timm

    model, pattern = timm.create_model(name), np.random.default_rng(0).normal(size=1009)
    for weight in model.parameters():
        if weight.ndim > 1:
            values = np.resize(pattern, weight.shape) / weight[0].numel() ** 0.5
            weight.data.copy_(torch.from_numpy(values))
        else:
            weight.data.fill_(0.5)
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
