"""Closed forms for Dir(α), with α [B, N] and S = Σα. Each result is [B]."""

import math

import torch
from torch import Tensor


def differential_entropy(alpha: Tensor) -> Tensor:
    strength = alpha.sum(1)
    log_beta = alpha.lgamma().sum(1) - strength.lgamma()
    return log_beta + (strength - alpha.shape[1]) * strength.digamma() - ((alpha - 1) * alpha.digamma()).sum(1)


def kl_to_uniform(alpha: Tensor) -> Tensor:
    """KL[Dir(α) ‖ Dir(1)]. Dir(1) has the constant density Γ(N)."""
    return -differential_entropy(alpha) - math.lgamma(alpha.shape[1])


def expected_entropy(alpha: Tensor) -> Tensor:
    """E[H(p)] = ψ(S + 1) − Σ (α_k/S)·ψ(α_k + 1)."""
    strength = alpha.sum(1, keepdim=True)
    return (alpha / strength * ((strength + 1).digamma() - (alpha + 1).digamma())).sum(1)


def uncertainty_scores(alpha: Tensor) -> dict[str, Tensor]:
    strength = alpha.sum(1)
    total, expected = torch.special.entr(alpha / strength[:, None]).sum(1), expected_entropy(alpha)
    return {
        "entropy": total,
        "expected_entropy": expected,
        "mutual_information": total - expected,
        "vacuity": alpha.shape[1] / strength,
        "differential_entropy": differential_entropy(alpha),
    }
