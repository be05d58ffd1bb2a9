"""Predictive distributions over one real target, and the evidential head that gives one. Tensors are [B]."""

import math
from dataclasses import dataclass

import scipy
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.compute import as_float64
from rsbench.core.errors import InputError

_FLOOR = 1e-6  # keeps a softplus that underflows away from 0
_FREEDOM_STEP = 1e-4  # relative; of the difference that gives a quantile its gradient


def positive(z: Tensor) -> Tensor:
    return F.softplus(z) + _FLOOR


def _errors(targets: Tensor, mean: Tensor) -> Tensor:
    """Targets [B, 1] must not broadcast against means [B]."""
    if targets.shape not in (mean.shape, (*mean.shape, 1)):
        raise InputError(f"There must be one target for each of {len(mean)} samples, not {[*targets.shape]}.")
    return targets.to(mean).reshape(mean.shape) - mean


def _student_nll(errors: Tensor, alpha: Tensor, omega: Tensor) -> Tensor:
    """With 2α degrees of freedom, and Ω that times the squared scale."""
    raised = alpha + 0.5
    return (math.pi * omega).log() / 2 + raised * (errors.square() / omega).log1p() + alpha.lgamma() - raised.lgamma()


@dataclass(frozen=True)
class RegressionPrediction:
    """A Student-t, or without degrees of ``freedom`` a Gaussian. Its variance is ``aleatoric + epistemic``."""

    mean: Tensor
    scale: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    freedom: Tensor | None = None

    def nll(self, targets: Tensor) -> Tensor:
        errors = _errors(targets, self.mean)
        if self.freedom is None:
            return (errors / self.scale).square() / 2 + self.scale.log() + math.log(2 * math.pi) / 2
        return _student_nll(errors, self.freedom / 2, self.freedom * self.scale.square())

    def half_width(self, coverage: float = 0.95) -> Tensor:
        """The central interval ``mean ± half_width`` has this probability."""
        if not 0 < coverage < 1:
            raise InputError(f"The coverage must lie between 0 and 1, as 0.95 does, not {coverage}.")
        share = (1 + coverage) / 2
        if self.freedom is None:
            return self.scale * scipy.stats.norm.ppf(share)
        fixed = self.freedom.detach()
        at, above = (
            torch.as_tensor(scipy.stats.t.ppf(share, fixed.cpu().double().numpy() * factor))
            for factor in (1, 1 + _FREEDOM_STEP)
        )
        slope = ((above - at) / _FREEDOM_STEP).to(fixed) / fixed  # SciPy's quantile has no gradient of its own
        return self.scale * (at.to(fixed) + slope * (self.freedom - fixed))


def gaussian_mixture(means: Tensor, variances: Tensor) -> RegressionPrediction:
    """The Gaussian with the mean and variance of an equal mixture [B, S] (Lakshminarayanan et al. 2017)."""
    mean, aleatoric = means.mean(1), variances.mean(1)
    epistemic = (means - mean[:, None]).square().mean(1)
    return RegressionPrediction(mean, (aleatoric + epistemic).sqrt(), aleatoric, epistemic)


class NIGHead(nn.Module):
    """A normal-inverse-gamma prior over a Gaussian's mean and variance (Amini et al. 2020), on any features.

    Loss = the Student-t's NLL + penalty·|y − γ|·(2ν + α).
    """

    def __init__(self, in_features: int, penalty: float = 0.01) -> None:
        super().__init__()
        self.linear, self.penalty = nn.Linear(in_features, 4), penalty

    def forward(self, features: Tensor) -> Tensor:
        """[B, in_features] to z [B, 4]."""
        return self.linear(features)

    def nig_parameters(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(γ, ν, α, β), where ν and β are above 0 and α is above 1."""
        nu, excess, beta = positive(z[:, 1:]).unbind(1)
        return z[:, 0], nu, 1 + excess, beta

    def predictive(self, z: Tensor) -> RegressionPrediction:
        gamma, nu, alpha, beta = self.nig_parameters(z)
        aleatoric, scale = beta / (alpha - 1), (beta * (1 + nu) / (nu * alpha)).sqrt()
        return RegressionPrediction(gamma, scale, aleatoric, aleatoric / nu, 2 * alpha)

    def predict_with_uncertainty(self, features: Tensor) -> RegressionPrediction:
        """In float64."""
        return self.predictive(as_float64(self(features)))

    def get_loss(self, z: Tensor, targets: Tensor) -> Tensor:
        """The mean training loss of z, the output of `forward`, for targets [B] or [B, 1]."""
        gamma, nu, alpha, beta = self.nig_parameters(z.to(torch.promote_types(z.dtype, torch.float32)))
        errors = _errors(targets, gamma)
        fit = _student_nll(errors, alpha, 2 * beta * (1 + nu) / nu)
        return (fit + self.penalty * errors.abs() * (2 * nu + alpha)).mean()
