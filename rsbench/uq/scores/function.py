"""Every uncertainty score of a model, read from one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.repair.taps import Tap, readout_layer, with_features
from rsbench.core.classifier import Classifier, SampledClassifier
from rsbench.core.compute import as_float64
from rsbench.uq.scores import GENERIC, KNOWN, SCORES, SIGNED, needing
from rsbench.uq.scores.base import FEATURES, GRADIENT, LOGITS, TRAINING_DATA, ScoreInputs

MAX_FITTED = 20_000  # training samples
_NONCONFORMITIES = ("probability", "plausibility")
_TINY = 1e-100
NEGLIGIBLE = 1e-300  # below this a score is 0: what is left there is the floor that keeps logarithms finite


def feature_layer(model: Classifier, probe: Tensor) -> tuple[Tap | None, bool]:
    """As `readout_layer`, for a model that is one deterministic network."""
    single = not isinstance(model, SampledClassifier) and not model.depends_on_batch
    return readout_layer(model.deployed_outputs, probe, model.n_classes) if single else (None, True)


def why_unsupported(model: Classifier, probe: Tensor, draws: int, has_training_data: bool) -> dict[str, str]:
    """Every score that the model might have, its own first, with why it has not, or an empty text."""
    raw, features = with_features(lambda x: model.deployed_outputs(x, draws), probe, feature_layer(model, probe)[0])
    needs = {
        LOGITS: (model.is_softmax, "its probabilities are not the softmax of one set of logits"),
        GRADIENT: (model.differentiable and not model.depends_on_batch, "it has no input gradient for a single image"),
        FEATURES: (features is not None, "it has no single last dense layer whose input could be read"),
        TRAINING_DATA: (has_training_data, "it is fitted on a training split, and the data has none"),
    }
    found = dict.fromkeys([*model.uncertainty(raw), *GENERIC], "")
    for name, score in SCORES.items():
        unmet = [why for need, (is_met, why) in needs.items() if need in score.needs and not is_met]
        found[name] = unmet[0] if unmet else score.why_unsupported(_inputs(model, raw, features))
    return found


def _inputs(model: Classifier, raw: Tensor, features: Tensor | None) -> ScoreInputs:
    return ScoreInputs(model, raw, raw[:, :0] if features is None else as_float64(features))


def unsaturated(name: str, score: Tensor) -> Tensor:
    """A rising function of the score whose gradient does not fade as the model grows sure."""
    if name not in (*KNOWN, *_NONCONFORMITIES):  # a user's, of either sign
        return (score / _TINY).asinh()
    return score.asinh() if name in SIGNED else score.clamp_min(NEGLIGIBLE).log()


@dataclass(frozen=True)
class ScoreFunction:
    """``names`` are scores, or, given labels, the model's kinds of nonconformity."""

    deployed: DeployedModel
    fitted: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    """For each score, in float64 where the outputs are."""
    layer: Tap | None = None
    """Whose input the features are."""

    def layer_for(self, names: Sequence[str]) -> Tap | None:
        return self.layer if needing(FEATURES, names) else None

    @property
    def model(self) -> Classifier:
        return self.deployed.model

    def values(
        self, names: Sequence[str], raw: Tensor, features: Tensor | None, labels: Tensor | None = None
    ) -> Tensor:
        """[B, len(names)] from float64 outputs, differentiably. It does not move the input for any score."""
        model = self.model
        own, tables = cache(lambda: model.uncertainty(raw)), cache(lambda: model.nonconformity(raw))

        def value(name: str) -> Tensor:
            if name in SCORES:
                return SCORES[name](_inputs(model, raw, features), self.fitted.get(name, {}))
            if name in own():
                return own()[name]
            assert labels is not None
            return tables()[name].gather(1, labels.to(raw.device)[:, None])[:, 0]

        return torch.stack([value(name) for name in names], dim=1)

    def read(self, names: Sequence[str], x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """(raw outputs, scores [B, len(names)]) of the deployed model. A NaN score is +inf: not sure at all."""
        self.deployed.count(len(x), 2 * (moving := len(needing(GRADIENT, names))), moving)
        raw, scores = self.deployed.batcher.map(lambda *part: self._read(names, *part), x, labels)
        return raw, scores.masked_fill(scores.isnan(), torch.inf).masked_fill(scores.abs() < NEGLIGIBLE, 0)

    def features(self, x: Tensor) -> Tensor:
        features = with_features(self.deployed.outputs, x, self.layer)[1]
        assert features is not None
        return features

    def _read(self, names: Sequence[str], x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        raw, features = with_features(self.deployed.outputs, x, self.layer_for(names))
        scores = self.values(names, raw, features, labels)
        for name in needing(GRADIENT, names):
            moved = with_features(self.deployed.outputs, SCORES[name].moved(self.model, x), self.layer_for([name]))
            scores[:, names.index(name)] = self.values([name], *moved)[:, 0]
        return raw, scores


def placed(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """What a score has fitted, where `as_float64` puts the outputs."""
    return {name: one if device.type == "mps" else one.to(device) for name, one in tensors.items()}
