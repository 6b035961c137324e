"""What training minimises."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skad._parts import Part
from skad.nn._autoencoder import Output


@dataclass(frozen=True)
class Objective(Part):
    """The terms of the loss.

    Parameters
    ----------
    cross_entropy : bool
        Use it in place of the squared error.
    sparsity : float
        The weight of the L1 penalty on the code.
    bounded_code : bool
        Whether the code is a sigmoid's, whose size needs no normalising.
    kl_weight : float
        The weight of a Gaussian code's KL divergence.
    winner_takes_all : bool
        Give most of each sample's gradient to its best decoder.
    losers_share : float
        The rest, which all decoders share. Without it, a loser would never come back.
    focus : float
        Weight each row by its relative error to this power.
    """

    cross_entropy: bool = False
    sparsity: float = 0.0
    bounded_code: bool = False
    kl_weight: float = 0.0
    winner_takes_all: bool = False
    losers_share: float = 0.05
    focus: float = 0.0


class Loss(nn.Module):
    """The mean over samples of the reconstruction error plus the penalties on the code."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.phase = 1.0  # share of the sparsity penalty that training has phased in

    def forward(self, output: Output, target: Tensor) -> Tensor:
        objective = self.objective
        if len(output.reconstructions) == 1:
            losses = self._errors(output.reconstructions[0], target)
        else:
            errors = torch.stack([self._errors(r, target) for r in output.reconstructions])
            losses = errors.mean(0)
            if objective.winner_takes_all:
                losses = torch.lerp(errors.amin(0), losses, objective.losers_share)
        if output.penalties is not None:
            return (losses + output.penalties.mean(0)).mean()
        if objective.focus:
            # Most positions show background. Unweighted, the rare ones would be learned last.
            relative = losses.detach() + 1e-12
            weights = (relative / relative.mean()).clamp(max=4) ** objective.focus
            losses = losses * weights / weights.mean()
        loss = losses.mean()
        if objective.sparsity:
            phase = self.phase if self.training else 1
            loss = loss + phase * objective.sparsity * _l1(output.code, objective.bounded_code)
        if output.log_variance is not None:
            mean, log_variance = output.code.float(), output.log_variance.float()
            divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
            loss = loss + objective.kl_weight * divergence
        return loss

    def _errors(self, reconstruction: Tensor, target: Tensor) -> Tensor:
        """One error for each sample."""
        reconstruction, target = reconstruction.movedim(1, -1), target.movedim(1, -1)
        if self.objective.cross_entropy:
            chance = (reconstruction / 2 + 0.5).clamp(1e-6, 1 - 1e-6)
            truth = (target.float() / 2 + 0.5).clamp(0, 1)
            errors = F.binary_cross_entropy_with_logits(chance.logit(), truth, reduction="none")
            return errors.flatten(1).mean(1)
        return _MeanSquare.apply(reconstruction.flatten(1), target.flatten(1))


def _l1(code: Tensor, bounded: bool) -> Tensor:
    """The mean absolute activation; of an unbounded code, in units of each unit's own RMS.

    Without that, shrinking the code and growing the decoder would dodge the penalty.
    """
    units = code.float().movedim(1, -1).flatten(0, -2)
    size = units.abs().mean(0)
    return (size if bounded else size / (units.square().mean(0) + 1e-4).sqrt()).mean()


class _MeanSquare(torch.autograd.Function):
    """The squared error along the last axis, in a third of autograd's passes over memory."""

    @staticmethod
    def forward(ctx, estimate: Tensor, target: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        residual = (estimate - target).to(target.dtype)
        ctx.save_for_backward(residual)
        return torch.linalg.vector_norm(residual, dim=-1).float().square_() / residual.shape[-1]

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[no-untyped-def]
        (residual,) = ctx.saved_tensors
        return residual * (grad[..., None] * (2 / residual.shape[-1])).to(residual.dtype), None
