"""Every uncertainty score of a model, read from one pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.repair.taps import BACKBONES, Tap, Taps, readout_layer, with_features
from rsbench.core.classifier import Classifier, SampledClassifier
from rsbench.core.compute import as_float64
from rsbench.models.competitor import Competitor
from rsbench.uq.scores import GENERIC, KNOWN, SCORES, SIGNED, needing
from rsbench.uq.scores.base import FEATURES, GRADIENT, LAST_LAYER, LOGITS, TRAINING_DATA, Score, ScoreInputs, logits_of
from rsbench.uq.scores.own import UsersScore

_NONCONFORMITIES = ("probability", "plausibility")
_TINY, _AGREEMENT = 1e-100, 1e-2
NEGLIGIBLE = 1e-300  # below this a score is 0: what is left there is the floor that keeps logarithms finite


def feature_layer(model: Classifier, probe: Tensor) -> tuple[Tap | None, bool]:
    """As `readout_layer`, for a model that is one deterministic network."""
    single = not isinstance(model, SampledClassifier) and not model.depends_on_batch
    return readout_layer(model.deployed_outputs, probe, model.n_classes) if single else (None, True)


def score_layer(model: Classifier, probe: Tensor) -> tuple[Tap | None, bool]:
    """As `feature_layer`, but a competitor of several members or draws has features too."""
    is_several = isinstance(model, Competitor) and isinstance(model, SampledClassifier)
    return (BACKBONES, True) if is_several else feature_layer(model, probe)


def last_layer(model: Classifier, probe: Tensor, layer: Tap | None) -> dict[str, Tensor] | None:
    """The ``weight`` and ``bias`` that make the class scores of the features, if the layer does so.

    A temperature may follow it, and so may a softmax, which adds the same to all of a sample's scores.
    """
    if layer is None or layer.width < model.n_classes:
        return None
    with Taps(len(probe), ()) as taps:
        theirs = model.class_scores(model.deployed_outputs(probe)).cpu()
    weight, bias = taps.weights[layer]
    found = {"weight": weight, "bias": weight.new_zeros(len(weight)) if bias is None else bias}
    found = {name: part.detach()[: model.n_classes].cpu().double() for name, part in found.items()}
    ours = logits_of(taps.inputs[layer].detach().cpu().double(), found)
    ours, theirs = (scores - scores.mean(1, keepdim=True) for scores in (ours, theirs))
    scale = (ours * theirs).sum() / ours.square().sum()
    fits = scale > 0 and (scale * ours - theirs).norm() <= _AGREEMENT * theirs.norm()
    return {name: scale * part for name, part in found.items()} if fits else None


def why_unsupported(
    model: Classifier, probe: Tensor, draws: int, has_training_data: bool, scores: Mapping[str, Score] = SCORES
) -> dict[str, str]:
    """Every score that the model might have, its own first, with why it has not, or an empty text."""
    layer = score_layer(model, probe)[0]
    raw, features = with_features(lambda x: model.deployed_outputs(x, draws), probe, layer)
    needs = {
        LOGITS: (model.is_softmax, "its probabilities are not the softmax of one set of logits"),
        GRADIENT: (model.differentiable and not model.depends_on_batch, "it has no input gradient for a single image"),
        FEATURES: (features is not None, "it has no single last dense layer whose input could be read"),
        LAST_LAYER: (last_layer(model, probe, layer), "its class scores are not the outputs of one dense layer"),
        TRAINING_DATA: (has_training_data, "it is fitted on a training split, and the data has none"),
    }
    found = dict.fromkeys([*model.uncertainty(raw), *GENERIC], "")
    for name, score in scores.items():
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
    table: Mapping[str, Score] = field(default_factory=lambda: SCORES)
    """With the user's own."""

    def layer_for(self, names: Sequence[str]) -> Tap | None:
        return self.layer if needing(FEATURES, names, self.table) else None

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
            if name in self.table:
                return self.table[name](_inputs(model, raw, features), self.fitted.get(name, {}))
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


def with_users(model: Classifier | None, functions: Mapping[str, Callable[..., Any]]) -> dict[str, Score]:
    """Ours, and those of the user's that the model does not give itself."""
    inside = getattr(model, "own_scores", {})
    return SCORES | {name: UsersScore(name, one) for name, one in functions.items() if name not in inside}
