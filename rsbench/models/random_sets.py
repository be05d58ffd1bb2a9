"""The random-set heads (Manchingal et al., ICLR 2025), as modules that fit any backbone.

B is the batch, N the classes and F the focal sets. Every map between them is a matrix product.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.classifier import Classifier, Prediction, entropy, safe_log
from rsbench.core.compute import as_float64
from rsbench.core.errors import InputError
from rsbench.core.focal_sets import FocalSets
from rsbench.models.competitor import HeadOnBackbone
from rsbench.models.intervals import Box, propagate

CLIP = 1e-7


class RandomSetHead(nn.Module):
    """A linear layer with an output z for each focal set, and the maps from masses to classes.

    Masses have a column for each set of ``focal_sets.with_full_set()``.
    """

    membership: Tensor

    def __init__(self, in_features: int, focal_sets: FocalSets) -> None:
        super().__init__()
        self.focal_sets = focal_sets
        self.linear = nn.Linear(in_features, len(focal_sets))
        self.register_buffer("membership", focal_sets.with_full_set().membership(), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """[B, ..., in_features] to z [B, ..., F]. Dense features have their channels last."""
        if features.shape[-1] != self.linear.in_features:
            raise InputError(
                f"The head takes {self.linear.in_features} features on the last axis, not {(*features.shape,)}. For "
                "maps [B, C, H, W], pass features.movedim(1, -1)."
            )
        return self.linear(features)

    def predict_with_uncertainty(self, features: Tensor) -> Prediction:
        """log BetP with ``entropy``, ``credal_width`` and ``top_two``, all in float64."""
        z = as_float64(self(features))
        rows, shape = z.flatten(0, -2), z.shape[:-1]
        scores = {name: score.view(shape) for name, score in self.uncertainty(rows).items()}
        return Prediction(self.log_probs(rows).view(*shape, -1), scores, z)

    def get_loss(self, z: Tensor, labels: Tensor, ignore_label: int = 255) -> Tensor:
        """The mean training loss of z, the output of `forward`, for class numbers [B] or masks [B, H, W]."""
        if z.ndim > 2:
            if labels.shape != z.shape[:-1]:
                raise InputError(f"The masks have shape {(*labels.shape,)}, and the outputs {(*z.shape[:-1],)}.")
            z, labels = z[labels != ignore_label], labels[labels != ignore_label].long()
            if not len(z):
                return z.sum()
        with torch.autocast(z.device.type, enabled=False):  # the clip at 1 − 1e-7 needs float32
            return self.sample_losses(z.to(torch.promote_types(z.dtype, torch.float32)), labels).mean()

    def sample_losses(self, z: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def masses(self, z: Tensor) -> Tensor:
        """A mass function for each sample: non-negative, and summing to 1."""
        raise NotImplementedError

    def class_scores(self, z: Tensor) -> Tensor:
        """[B, N]: the singletons' logits, which no sigmoid has flattened."""
        return z[:, : self.focal_sets.n_classes]

    def pignistic(self, masses: Tensor) -> Tensor:
        """[B, N]: BetP(y) = Σ m(A)/|A| over the sets A that hold y."""
        membership = self.membership.to(masses)
        return (masses / membership.sum(1)) @ membership

    def plausibility(self, masses: Tensor) -> Tensor:
        """[B, N]: Pl({y}) = Σ m(A) over the sets A that hold y. Bel({y}) is just m({y})."""
        return masses @ self.membership.to(masses)

    def log_probs(self, z: Tensor) -> Tensor:
        return safe_log(self.pignistic(self.masses(z)))

    def uncertainty(self, z: Tensor) -> dict[str, Tensor]:
        masses = self.masses(z)
        betp = self.pignistic(masses)
        (top, classes), n = betp.topk(2, dim=1), self.focal_sets.n_classes
        # Sums of small masses keep the digits that Pl − Bel and 1 − BetP would lose.
        widths = masses[:, n:] @ self.membership.to(masses)[n:]
        return {
            "entropy": entropy(safe_log(betp)),
            "credal_width": widths.gather(1, classes[:, :1])[:, 0],
            "top_two": betp.scatter(1, classes[:, :1], 0).sum(1) + top[:, 1],
        }

    def worst_outputs(self, features: Box, labels: Tensor) -> Tensor:
        """The lower bound of z for the sets that hold the label, and the upper bound for the others."""
        middle, radius = propagate(self.linear, features)
        return middle + (1 - 2 * self._holds(labels, middle)) * radius

    def _holds(self, labels: Tensor, like: Tensor) -> Tensor:
        """[B, F]: 1 where the set holds the label."""
        return self.membership.to(like)[: len(self.focal_sets)].T[labels]

    def _with_full_set(self, masses: Tensor) -> Tensor:
        return F.pad(masses, (0, len(self.membership) - masses.shape[1]))


class BeliefHead(RandomSetHead):
    """sigmoid(z_A) estimates Bel(A). Loss = Σ_A BCE + α·Σ relu(−m) + β·relu(Σm − 1).

    With ``clipped``, as published, the loss sees only beliefs clipped to [1e-7, 1 − 1e-7], so it has no
    gradient at all where every |z| > 17. Without, the BCE is taken in logit space.
    """

    moebius: Tensor

    def __init__(
        self,
        in_features: int,
        focal_sets: FocalSets,
        alpha: float = 1e-3,
        beta: float = 1e-3,
        clipped: bool = True,
    ) -> None:
        super().__init__(in_features, focal_sets)
        self.alpha, self.beta, self.clipped = alpha, beta, clipped
        # The alternating-sign formula inverts ζ only for a family that is closed under subsets.
        inverse = torch.linalg.solve_triangular(focal_sets.subsets(), torch.eye(len(focal_sets)), upper=False)
        self.register_buffer("moebius", inverse, persistent=False)

    def beliefs(self, z: Tensor) -> Tensor:
        return z.sigmoid()

    def signed_masses(self, beliefs: Tensor) -> Tensor:
        """[B, F]: the solution m of Bel = ζ·m, which may be negative and need not sum to 1."""
        return beliefs @ self.moebius.to(beliefs).T

    def masses(self, z: Tensor) -> Tensor:
        masses = self._with_full_set(self.signed_masses(self.beliefs(z)).relu())
        shortfall = (1 - masses.sum(1, keepdim=True)).relu()
        masses = masses + F.pad(shortfall, (masses.shape[1] - 1, 0))
        return masses / masses.sum(1, keepdim=True)

    def sample_losses(self, z: Tensor, labels: Tensor) -> Tensor:
        target, beliefs = self._holds(labels, z), self.beliefs(z)
        if self.clipped:
            beliefs = beliefs.clamp(CLIP, 1 - CLIP)
            fit = _bce(beliefs, target)
        else:
            fit = F.binary_cross_entropy_with_logits(z, target, reduction="none")
        masses = self.signed_masses(beliefs)
        return fit.sum(1) + self.alpha * (-masses).relu().sum(1) + self.beta * (masses.sum(1) - 1).relu()


class MassHead(RandomSetHead):
    """s = sigmoid(z) and m = s/Σs. Loss = Σ_y BCE(BetP, one-hot) + α·(Σs − 1)².

    ``soft_target`` aims at the BetP of 0.9 on {y} and 0.1 spread over the compound sets that hold y.
    """

    def __init__(
        self,
        in_features: int,
        focal_sets: FocalSets,
        alpha: float = 1e-3,
        soft_target: bool = False,
        activation: Literal["sigmoid", "softmax"] = "sigmoid",
    ) -> None:
        super().__init__(in_features, focal_sets)
        if activation not in ("sigmoid", "softmax"):
            raise InputError(f"activation must be 'sigmoid' or 'softmax', not {activation!r}.")
        self.alpha, self.soft_target, self.activation = alpha, soft_target, activation

    def masses(self, z: Tensor) -> Tensor:
        # s/Σs as a softmax of log s, which holds up when every sigmoid underflows.
        return self._with_full_set((F.logsigmoid(z) if self.activation == "sigmoid" else z).softmax(1))

    def sample_losses(self, z: Tensor, labels: Tensor) -> Tensor:
        betp = self.pignistic(self.masses(z)).clamp(CLIP, 1 - CLIP)
        fit = _bce(betp, self._target(labels, z)).sum(1)
        return fit + self.alpha * (z.sigmoid().sum(1) - 1) ** 2 if self.activation == "sigmoid" else fit

    def _target(self, labels: Tensor, like: Tensor) -> Tensor:
        n_classes = self.focal_sets.n_classes
        singletons, compound = self._holds(labels, like).tensor_split([n_classes], dim=1)
        if not self.soft_target:
            return singletons
        spread = 0.1 * compound / compound.sum(1, keepdim=True).clamp_min(1)
        masses = torch.cat([singletons * (1 - spread.sum(1, keepdim=True)), spread], dim=1)
        return self.pignistic(self._with_full_set(masses))


def _bce(probs: Tensor, target: Tensor) -> Tensor:
    """Unlike torch's, this lets a NaN through, for the training loop and the judge to report."""
    return -(target * probs.log() + (1 - target) * torch.log1p(-probs))


class RandomSetReader(Classifier):
    """Outputs that a `RandomSetHead` reads."""

    head: Any

    def log_probs(self, raw: Tensor) -> Tensor:
        return self.head.log_probs(raw)

    def class_scores(self, raw: Tensor) -> Tensor:
        return self.head.class_scores(raw)

    def loss(self, raw: Tensor, labels: Tensor) -> Tensor:
        return self.head.sample_losses(raw, labels)

    def uncertainty(self, raw: Tensor) -> dict[str, Tensor]:
        return self.head.uncertainty(raw)

    def nonconformity(self, raw: Tensor) -> dict[str, Tensor]:
        """1 − Pl({y}) is the mass of the sets that lack y."""
        masses = self.head.masses(raw)
        return super().nonconformity(raw) | {"plausibility": masses @ (1 - self.head.membership.to(masses))}


class RandomSetNetwork(HeadOnBackbone, RandomSetReader):
    uses_focal_sets = True

    def worst_outputs(self, features: Box, labels: Tensor) -> Tensor:
        return self.head.worst_outputs(features, labels)
