"""The scores of the logits z and the probabilities p."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rsbench.attacks.losses import input_gradient
from rsbench.core.classifier import Classifier, complement
from rsbench.core.compute import as_float64, full_precision
from rsbench.uq.scores.base import GRADIENT, LOGITS, Score, ScoreInputs

ODIN_TEMPERATURE, ODIN_STEP = 1000.0, 0.0014  # the paper's; tuning them would take OoD data


class MaxProbability(Score):
    """1 − max p (Hendrycks and Gimpel 2017)."""

    def __call__(self, inputs: ScoreInputs, fitted: Mapping[str, Tensor]) -> Tensor:
        return complement(inputs.model.stated_log_probs(inputs.raw)).amin(1)


class Energy(Score):
    """−log Σ exp z (Liu et al. 2020)."""

    needs, is_signed = {LOGITS}, True

    def __call__(self, inputs: ScoreInputs, fitted: Mapping[str, Tensor]) -> Tensor:
        return -inputs.model.class_scores(inputs.raw).logsumexp(1)

    def why_unsupported(self, inputs: ScoreInputs) -> str:
        is_normalised = inputs.model.gives_probabilities or (self(inputs, {}).abs() < 1e-2).all()
        return "its outputs are normalised already, so every input has the same energy" if is_normalised else ""


class Odin(Score):
    """1 − max softmax(z/T), after a small step of the input that raises that maximum (Liang et al. 2018)."""

    needs = {LOGITS, GRADIENT}  # noqa: RUF012

    def __call__(self, inputs: ScoreInputs, fitted: Mapping[str, Tensor]) -> Tensor:
        return complement(_tempered(inputs.model, inputs.raw)).amin(1)

    def moved(self, model: Classifier, x: Tensor) -> Tensor:
        with torch.enable_grad(), full_precision(x.device):
            start = x.detach().requires_grad_()
            gradient = input_gradient(_tempered(model, as_float64(model(start))).amax(1), start)
        return x + ODIN_STEP * gradient.nan_to_num(0.0).sign()


def _tempered(model: Classifier, raw: Tensor) -> Tensor:
    return (model.class_scores(raw) / ODIN_TEMPERATURE).log_softmax(1)
