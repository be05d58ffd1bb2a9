"""A model's decision as scores that can be bounded: its answer is a class if that one strictly leads all the others."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rsbench.certification.trace import NotCertifiable
from rsbench.core.classifier import Classifier, WithReadout
from rsbench.models.competitors.edl import EvidentialReader
from rsbench.models.external.loaders.onnx_file import OnnxModel
from rsbench.models.external.readouts import Concentrations, Logits, OneOutput
from rsbench.models.external.wrapper import Wrapped
from rsbench.models.random_sets import BeliefHead, MassHead, RandomSetHead, RandomSetReader

Scores = Callable[[Tensor], Tensor]
_NO_EVIDENCE = -15.0  # below this, softplus, exp and ELU may round to the same α for two classes


def decision_of(model: Classifier) -> Scores:
    """From the inputs [B, ...]. There may be more scores than classes."""
    if model.random:
        raise NotCertifiable("it is a random model")
    if model.depends_on_batch:
        raise NotCertifiable("its outputs depend on the rest of the batch")
    if model.is_black_box:
        raise NotCertifiable("it runs outside PyTorch")
    if isinstance(model, Wrapped):
        model = copy.copy(model)
        model.own_scores = {}
        units = model.adapter.units
        if units.given or units.whole:  # those values differ from the scaled ones by less than the rounding allowance
            model._modules = dict(model._modules, adapter=copy.deepcopy(model.adapter))
            model.adapter.units.given, model.adapter.units.whole = None, ()
    read = _reader(model)
    return lambda x: read(model(x))


def traceable(model: Classifier) -> Classifier:
    """With an ONNX file's converted copy in place of ONNX Runtime. The prover checks the graph against the latter."""
    if not (isinstance(model, Wrapped) and isinstance(model.module, OnnxModel)):
        return model
    module: OnnxModel = copy.copy(model.module)
    model, module.uses_copy = copy.copy(model), True
    model._modules = dict(model._modules, module=module)
    return model


def _inherits(one: object, kind: type, *methods: str) -> bool:
    """A subclass that overrides these may decide otherwise."""
    return all(getattr(type(one), name, None) is getattr(kind, name) for name in methods)


def _reader(model: Any) -> Scores:
    if _inherits(model, Wrapped, "log_probs") or _inherits(model, WithReadout, "log_probs"):
        return _reader(model.readout)
    if _inherits(model, Classifier, "log_probs") or _inherits(model, Logits, "log_probs"):
        return lambda raw: raw
    if _inherits(model, OneOutput, "log_probs"):
        threshold = float(torch.tensor(model.shift).sigmoid()) if model.is_probability else model.shift
        return lambda raw: _with_floor(raw, threshold).flip(1)
    if _inherits(model, Concentrations, "log_probs", "concentration"):
        return lambda raw: _with_floor(raw, -model.prior)
    if _inherits(model, EvidentialReader, "log_probs", "concentration"):
        return lambda raw: _with_floor(raw, 0.0 if model.activation == "relu" else _NO_EVIDENCE)
    if _inherits(model, RandomSetReader, "log_probs") and _inherits(
        model.head, RandomSetHead, "log_probs", "pignistic"
    ):
        return _pignistic(model.head)
    raise NotCertifiable(f"it decides by {type(model).log_probs.__qualname__}, for which rsbench has no bounds")


def _with_floor(raw: Tensor, floor: float) -> Tensor:
    """Evidence that is cut off ties two classes, so the answer must also lead this constant."""
    return torch.cat([raw, raw.new_full((len(raw), 1), floor)], dim=1)


def _pignistic(head: Any) -> Scores:
    """BetP before its normalisation, which changes no order; nor does the mass of the full set."""
    shares = (head.membership / head.membership.sum(1, keepdim=True))[: len(head.focal_sets)]
    if _inherits(head, BeliefHead, "masses"):
        return lambda z: head.signed_masses(head.beliefs(z)).relu() @ shares.to(z)
    if _inherits(head, MassHead, "masses") and head.activation == "sigmoid":
        return lambda z: z.sigmoid() @ shares.to(z)
    raise NotCertifiable("its masses come from a softmax or a division, for which rsbench has no bounds")
