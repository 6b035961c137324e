import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from skad.features import Affine
from skad.nn import (
    ACB,
    Architecture,
    Autoencoder,
    Loss,
    Objective,
    Output,
    blur,
    fold,
    fold_acb,
    to_acb,
)
from skad.nn._autoencoder import KeepLargest
from skad.scoring import ImageError

seeded = settings(derandomize=True, deadline=None, max_examples=40)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randomise(module):
    with torch.no_grad():
        for name, value in module.state_dict().items():
            if value.is_floating_point():
                value.uniform_(0.5, 2) if "running_var" in name else value.normal_(0, 0.3)
    return module


@seeded
@given(st.integers(3, 6), st.integers(3, 6), st.integers(1, 3), st.booleans(), st.integers(1, 2))
def test_a_block_is_three_convolutions_and_folds_exactly(kh, kw, stride, transposed, groups):
    layer, convolve = (
        (nn.ConvTranspose2d, F.conv_transpose2d) if transposed else (nn.Conv2d, F.conv2d)
    )
    block = randomise(ACB(layer(4, 6, (kh, kw), stride, padding=1, groups=groups))).double()
    x = torch.randn(2, 4, 11, 12).double()
    top, left = (kh - 1) // 2, (kw - 1) // 2
    kernels = [
        block.square.weight,
        F.pad(block.horizontal, (0, 0, top, top)),
        F.pad(block.vertical, (left, left, 0, 0)),
    ]
    expected = sum(convolve(x, k, stride=stride, padding=1, groups=groups) for k in kernels)
    expected = expected + block.square.bias[:, None, None]
    assert_close(block(x), expected)
    assert_close(block.fold()(x), expected)
    assert type(block.fold()) is layer
    branches = [block.square.weight, block.horizontal, block.vertical]
    assert_close(*(torch.autograd.grad(y.square().sum(), branches) for y in (block(x), expected)))


def test_any_cnn_takes_blocks_and_gives_them_back():
    shared = nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect", dilation=2)
    cnn = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), shared, nn.Sequential(shared))
    x = torch.randn(2, 3, 9, 9)
    with_blocks = to_acb(to_acb(cnn.eval()))
    assert type(cnn[0]) is nn.Conv2d
    assert type(with_blocks[0].square) is nn.Conv2d
    assert with_blocks[2] is with_blocks[3][0]
    assert_close(with_blocks(x), cnn(x))
    folded = fold_acb(randomise(with_blocks))
    assert_close(folded(x), with_blocks(x))
    assert folded.state_dict().keys() == cnn.state_dict().keys()


@seeded
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 4))
def test_the_network_fits_any_image(height, width, channels):
    network = Autoencoder(Architecture((channels, height, width), (4, 6), 5), torch.Generator())
    x = torch.randn(2, channels, height, width)
    assert network(x).reconstructions[0].shape == x.shape


def test_patch_layers_are_convolutions():
    network = Autoencoder(Architecture((3, 8, 12), (4,), 5), torch.Generator())
    down, up = network.encoder[0], network.decoders[0][-1]
    x = torch.randn(2, 3, 8, 12)
    assert_close(down(x), F.conv2d(x, down.weight, down.bias, stride=4))
    assert_close(up(down(x)), F.conv_transpose2d(down(x), up.weight, up.bias, stride=4))


@pytest.mark.parametrize("shape", [(3, 39, 39), (7,)])
def test_scoring_folds_blocks_and_batch_norm_exactly(shape):
    design = Architecture(shape, (4, 6), 5, asymmetric=True, batch_norm=True, n_hypotheses=2)
    network = randomise(Autoencoder(design, torch.Generator())).double().eval()
    folded, x = fold(network), torch.randn(5, *shape).double()
    assert not any(isinstance(m, ACB | nn.BatchNorm1d | nn.BatchNorm2d) for m in folded.modules())
    assert_close(folded.reconstruct(x), network(x).reconstructions)


def test_the_loss_is_the_mean_squared_error_plus_the_mean_activation():
    estimate, target = torch.randn(4, 3, 5, 5, requires_grad=True), torch.randn(4, 3, 5, 5)
    code = torch.rand(4, 6)
    loss = Loss(Objective(sparsity=0.2))(Output([estimate], code, None), target)
    expected = (
        F.mse_loss(estimate, target) + 0.2 * (code.mean(0) / code.square().mean(0).sqrt()).mean()
    )
    assert_close(loss, expected, rtol=1e-4, atol=0)
    assert_close(*(torch.autograd.grad(value, estimate) for value in (loss, expected)))


def test_the_winner_takes_most_of_the_gradient():
    near, far = (torch.full((1, 4), value, requires_grad=True) for value in (1.0, 1.1))
    for wins, least, most in ((True, 20, 100), (False, 0.9, 0.95)):
        loss = Loss(Objective(winner_takes_all=wins))(
            Output([near, far], near, None), 0 * near.detach()
        )
        to_near, to_far = torch.autograd.grad(loss, [near, far])
        assert least < to_near.sum() / to_far.sum() < most


@seeded
@given(st.integers(1, 130), st.integers(1, 130))
def test_smoothing_keeps_the_mean(height, width):
    errors = torch.rand(2, height, width)
    smooth = functools.partial(blur, sigma=height / 20)
    assert_close(smooth(errors).mean((1, 2)), errors.mean((1, 2)))
    assert smooth(errors).min() >= 0


@seeded
@given(st.integers(16, 40), st.integers(16, 40), st.integers(1, 3))
def test_the_folded_halving_is_a_mean_over_blocks(height, width, n_hypotheses):
    shape = (2, height, width)
    architecture = Architecture(shape, (4, 4), 3, n_hypotheses=n_hypotheses)
    network, x = Autoencoder(architecture, torch.Generator()), torch.randn(3, *shape)
    error = ImageError(halves=True, relative=0.75, variance_floor=0.05)
    maps = error.maps(x, Affine(mean=torch.zeros(2), weight=torch.ones(2)), error.fold(network))
    contrast = (F.avg_pool2d(x, 2, ceil_mode=True).var((2, 3), correction=0).mean(1) + 0.05) ** 0.75
    for errors, reconstruction in zip(maps, network(x).reconstructions, strict=True):
        residual = F.avg_pool2d(x - reconstruction, 2, ceil_mode=True)
        assert_close(errors.mean((1, 2)) * contrast, residual.square().mean((1, 2, 3)))


@seeded
@given(st.integers(4, 32))
def test_a_wide_code_keeps_only_its_largest_units(count):
    x = torch.randn(200, 512)
    active = KeepLargest(count)(x) > 0
    assert 0.8 * count < active.sum(1).float().mean() < 1.4 * count
    assert (x.masked_fill(~active, 9).amin(1) > x.masked_fill(active, -9).amax(1)).all()
