"""What is asked of every model's clean answers before any attack, since a misread model gives a confident table."""

import logging
import math
from functools import partial

import numpy as np

from rsbench.attacks.select_repair import unless_it_fails
from rsbench.core.constraints import WholeNumbers
from rsbench.core.errors import InputError
from rsbench.core.texts import decoded
from rsbench.data.dataset import HASHED_AT_ONCE, Dataset, Split
from rsbench.inputs.doubts import Doubts
from rsbench.inputs.handles import ModelHandle
from rsbench.inputs.own_answers import check_own_answers
from rsbench.models.external.wrapper import Wrapped
from rsbench.pipeline.context import Context
from rsbench.runners.attacks import AttackRunner
from rsbench.threats import ThreatGrid
from rsbench.threats.text import TextThreat

log = logging.getLogger(__name__)
_ROUNDING = 0.005  # of a published accuracy, and what another JPEG decoder does to it
_DEVIATIONS = 3
_FINEST = 0.05  # of ε
_NEARLY = 0.999  # of a whole step, which rounding may still reach


def check_inputs(context: Context) -> None:
    """Refuses a user's model that is not fed and read as its user would."""
    if check_inputs in context.seen:
        return
    context.seen.add(check_inputs)
    for note in _data_notes(context):
        log.info("%s", note)
    for handle in {handle.key: handle for handle in context.externals}.values():
        # A model that throws on these samples will do so again, in the stage whose job it is to report that.
        unless_it_fails(partial(_check_model, context, handle), raises=InputError)


def check_own_values(context: Context, dataset: Dataset, split: Split | None) -> None:
    for handle in {one.key: one for one in context.externals if one.dataset is dataset}.values():
        if split and split.given:
            check_own_answers(handle, split, context.device, context.batcher)


def _check_model(context: Context, handle: ModelHandle) -> None:
    if isinstance(model := handle.load(), Wrapped):
        limit = int(min(context.needs.samples, len(handle.dataset.test)))
        check_own_answers(handle, handle.dataset.test[:limit], context.device, context.batcher)
        doubts, rule = Doubts(handle, model, limit, context.device, context.batcher), model.reject_rule
        rejects_by_our_score = bool(rule and rule.above is not None and not model.own_scores)
        if why := doubts.about_outputs(context.needs.scores or rejects_by_our_score):
            raise InputError(f"{handle.name}: {why}")
        if not (handle.expected or context.settings.expect_clean) and (why := doubts.about_accuracy()):
            raise InputError(
                f"{handle.name}: {why} If it is right as it is, state its clean accuracy as --expect-clean."
            )


def check_threat(dataset: Dataset, grid: ThreatGrid, limit: int | None = None) -> None:
    grid.check(dataset.shape, dataset.kind, dataset.domain)
    _check_resolution(dataset, grid)
    _check_whole_numbers(dataset, grid)
    if issubclass(grid.norm, TextThreat) and grid.eps[-1]:
        texts = (decoded(dataset.test[row : row + 1].images())[0] for row in range(len(dataset.test[:limit])))
        if not any(grid.norm.choices(text, dataset.domain) for text in texts):
            raise InputError(
                f"No word of these texts may change under {grid.norm.symbol}, so every text would count as robust. "
                "Check --keep, and give --synonyms in their language; the default ones are English."
            )


def _check_whole_numbers(dataset: Dataset, grid: ThreatGrid) -> None:
    whole = dataset.domain.constraint(WholeNumbers)
    if not whole or dataset.domain.swappable or grid.norm.is_count or not (eps := float(grid.eps[-1])):
        return
    all_are_whole = len({*whole.places, *dataset.domain.fixed}) == math.prod(dataset.shape)
    if all_are_whole and eps < _NEARLY * min(whole.steps):
        raise InputError(
            f"No cell of {dataset.name} may change at ε = {eps:g}, so every row would count as robust. Its numbers are "
            f"all whole, and the smallest change of one takes ε = {min(whole.steps):.4g}. Raise --eps, or give --real "
            "or --swaps."
        )


def _check_resolution(dataset: Dataset, grid: ThreatGrid) -> None:
    """Attacks work in float32, where a large value cannot take a small step. Its survivors would be false."""
    if dataset.domain.own_units and not grid.norm.is_count and (eps := next(filter(None, grid.eps), None)):
        x = dataset.test[:HASHED_AT_ONCE].images()
        largest = float((x.abs() * ~dataset.domain.is_fixed(x)).max())
        if np.spacing(np.float32(largest)) > _FINEST * eps:
            raise InputError(
                f"{dataset.name} has values up to {largest:.4g}, where float32 cannot resolve ε = {float(eps):.4g}. "
                "Name such a feature in --fixed, or give the model centred values."
            )


def check_accuracy(runner: AttackRunner, wrong: np.ndarray) -> None:
    """On a part of the test split, ``--expect-clean`` also allows for the luck of the draw."""
    model, accuracy = runner.model, 1 - float(wrong.mean())
    log.info("%s (seed %d): %.1f%% right when clean.", model.name, model.seed, 100 * accuracy)
    expected = model.expected or runner.settings.expect_clean
    if expected is None:
        return
    n, total = len(runner.test), len(runner.dataset.test)
    allowed = _ROUNDING + _DEVIATIONS * math.sqrt(expected * (1 - expected) / n * (1 - n / total))
    if abs(accuracy - expected) > allowed:
        loaded, context = runner.deployed.model, runner.workspace
        why = (
            isinstance(loaded, Wrapped)
            and Doubts(model, loaded, runner.limit, context.device, context.batcher).about_accuracy()
        )
        advice = (
            f"It seems that {why}"
            if why
            else "Check the weights, --mean and --std, --resize and --crop, and the order of classes."
        )
        raise InputError(
            f"{model.name} is {accuracy:.2%} right on {n} clean samples, but --expect-clean says {expected:.2%} "
            f"(± {allowed:.2%}). {advice}"
        )


def _data_notes(context: Context) -> list[str]:
    notes = {dataset.note for dataset in context.datasets().values()}
    if any(
        model.dataset.was_unsplit and (model.dataset.decoder or model.dataset.scale) and context.to_train
        for model in context.externals
    ):
        notes.add(
            "Since competitors are trained on this data, every model is tested only on the part that is held out. "
            "Attack your own model by itself to test it on all the samples."
        )
    return sorted(notes - {""})


def warning_notes(context: Context) -> list[str]:
    """What every stage's tables must say of the data and of the users' models."""
    own = {f"{model.name}: {warning}" for model in context.externals for warning in model.warnings}
    failed = [f"{name} is left out. {error}" for name, error in context.failures.items()]
    return [*failed, *_data_notes(context), *sorted(own)]
