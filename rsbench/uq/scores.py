"""Every uncertainty score of a model, read from one pass. Higher always means less sure.

Beside the model's own scores stand the generic ones, with z the logits and p the probabilities:

- ``msp``: 1 − max p (Hendrycks and Gimpel 2017).
- ``energy``: −log Σ exp z (Liu et al. 2020).
- ``odin``: 1 − max softmax(z/T), after a small step of the input that raises that maximum (Liang et al. 2018).
- ``mahalanobis``: of the input of the dense layer that gives the outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.losses import input_gradient
from rsbench.attacks.repair.taps import Tap, readout_layer, with_features
from rsbench.core.classifier import Classifier, SampledClassifier, complement
from rsbench.core.compute import as_float64, full_precision
from rsbench.uq.mahalanobis import MAX_WIDTH, Gaussians

ODIN_TEMPERATURE, ODIN_STEP = 1000.0, 0.0014  # the paper's; tuning them would take OoD data
GENERIC = ("msp", "entropy", "energy", "odin", "mahalanobis")
_OWN = ("credal_width", "top_two", "expected_entropy", "mutual_information", "vacuity", "differential_entropy")
KNOWN = (*GENERIC, *_OWN)
SIGNED = ("energy", "differential_entropy")
"""All other scores are at least 0."""
_NONCONFORMITIES = ("probability", "plausibility")
_TINY = 1e-100
NEGLIGIBLE = 1e-300  # below this a score is 0: what is left there is the floor that keeps logarithms finite


def feature_layer(model: Classifier, probe: Tensor) -> tuple[Tap | None, bool]:
    """As `readout_layer`, for a model that is one deterministic network."""
    single = not isinstance(model, SampledClassifier) and not model.depends_on_batch
    return readout_layer(model.deployed_outputs, probe, model.n_classes) if single else (None, True)


def obstacles(model: Classifier, probe: Tensor, draws: int) -> dict[str, str]:
    """Every score that the model might have, its own first, with why it has not, or an empty text."""
    raw, features = with_features(lambda x: model.deployed_outputs(x, draws), probe, feature_layer(model, probe)[0])
    found = dict.fromkeys([*model.uncertainty(raw), *GENERIC], "")
    if not model.is_softmax:
        found["energy"] = found["odin"] = "its probabilities are not the softmax of one set of logits"
    elif model.gives_probabilities or (model.class_scores(raw).logsumexp(1).abs() < 1e-2).all():
        found["energy"] = "its outputs are normalised already, so every input has the same energy"
    if not found["odin"] and (model.depends_on_batch or not model.differentiable):
        found["odin"] = "it has no input gradient for a single image"
    if features is None:
        found["mahalanobis"] = "it has no single last dense layer whose input could be read"
    elif features.shape[1] > MAX_WIDTH:
        found["mahalanobis"] = f"its {features.shape[1]} features are more than the limit of {MAX_WIDTH}"
    return found


def unsaturated(name: str, score: Tensor) -> Tensor:
    """A rising function of the score whose gradient does not fade as the model grows sure."""
    if name not in (*KNOWN, *_NONCONFORMITIES):  # a user's, of either sign
        return (score / _TINY).asinh()
    return score.asinh() if name in SIGNED else score.clamp_min(NEGLIGIBLE).log()


@dataclass(frozen=True)
class ScoreFunction:
    """``names`` are scores, or, given labels, the model's kinds of nonconformity."""

    deployed: DeployedModel
    gaussians: Gaussians | None = None
    layer: Tap | None = None
    """Whose input the Gaussians are of."""

    def layer_for(self, names: Sequence[str]) -> Tap | None:
        return self.layer if "mahalanobis" in names else None

    @property
    def model(self) -> Classifier:
        return self.deployed.model

    def values(
        self, names: Sequence[str], raw: Tensor, features: Tensor | None, labels: Tensor | None = None
    ) -> Tensor:
        """[B, len(names)] from float64 outputs, differentiably. ``odin`` is that of an input already stepped."""
        model = self.model
        own, tables = cache(lambda: model.uncertainty(raw)), cache(lambda: model.nonconformity(raw))

        def value(name: str) -> Tensor:
            if name == "msp":
                return complement(model.stated_log_probs(raw)).amin(1)
            if name == "energy":
                return -model.class_scores(raw).logsumexp(1)
            if name == "odin":
                return complement(self._tempered(raw)).amin(1)
            if name == "mahalanobis":
                assert self.gaussians and features is not None
                return self.gaussians.distance(as_float64(features))
            if name in own():
                return own()[name]
            assert labels is not None
            return tables()[name].gather(1, labels.to(raw.device)[:, None])[:, 0]

        return torch.stack([value(name) for name in names], dim=1)

    def read(self, names: Sequence[str], x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """(raw outputs, scores [B, len(names)]) of the deployed model. A NaN score is +inf: not sure at all."""
        self.deployed.count(len(x), 2 * ("odin" in names), "odin" in names)
        raw, scores = self.deployed.batcher.map(lambda *part: self._read(names, *part), x, labels)
        return raw, scores.masked_fill(scores.isnan(), torch.inf).masked_fill(scores.abs() < NEGLIGIBLE, 0)

    def features(self, x: Tensor) -> Tensor:
        features = with_features(self.deployed.outputs, x, self.layer)[1]
        assert features is not None
        return features

    def _read(self, names: Sequence[str], x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        raw, features = with_features(self.deployed.outputs, x, self.layer_for(names))
        scores = self.values(names, raw, features, labels)
        if "odin" in names:
            scores[:, names.index("odin")] = self.values(["odin"], self.deployed.outputs(self._stepped(x)), None)[:, 0]
        return raw, scores

    def _tempered(self, raw: Tensor) -> Tensor:
        return (self.model.class_scores(raw) / ODIN_TEMPERATURE).log_softmax(1)

    def _stepped(self, x: Tensor) -> Tensor:
        with torch.enable_grad(), full_precision(x.device):
            start = x.detach().requires_grad_()
            gradient = input_gradient(self._tempered(as_float64(self.model(start))).amax(1), start)
        return x + ODIN_STEP * gradient.nan_to_num(0.0).sign()
