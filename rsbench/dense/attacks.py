"""The attacks on masks and on several labels. Each gets a grid of one ε, and submits each sample's best point."""

import math
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from rsbench.attacks.ascent import projected_ascent
from rsbench.attacks.attack import Attack
from rsbench.attacks.best import Best
from rsbench.attacks.context import AttackContext
from rsbench.attacks.losses import Loss, Outputs
from rsbench.attacks.oracle import ModelOracle, Response
from rsbench.attacks.square import WHOLE, square_search
from rsbench.core.choices import Effort
from rsbench.dense.goal import WRONG, WRONG_AND_ACCEPTED, WrongElements, margins
from rsbench.dense.repair import repairs_of
from rsbench.dense.targets import add_cheapest, target_classes
from rsbench.threats.base import unit_length

STEPS: dict[Effort, int] = {"quick": 20, "standard": 84, "thorough": 500}
_FIRST_WIDTH, _LAST_WIDTH = 1.0, 0.05  # of the right elements' mean margin when clean
_FIRST_STEP, _MOMENTUM, _WIDER = 1.0, 0.8, 0.5  # in ε; the last is by how much the ball is too large at first
_TARGETED = 0.1  # of the steps
_TRIAL_STEPS, _TRIAL_SAMPLES = 4, 4
_FEW_ELEMENTS, _STEPS_A_RANK = 100, 20
_QUERIES_A_STEP = 12


class _Run:
    """Keeps each sample's best point for the judge."""

    def __init__(self, context: AttackContext) -> None:
        self.context, self.goal, self.best = context, cast(WrongElements, context.goal), Best(context.x)
        self.ball = context.threat(context.rows, 0)

    def see(self, rows: Tensor, points: Tensor, response: Response) -> None:
        self.best.update(rows, response.margin, points)

    def submit(self, points: Tensor | None = None) -> None:
        rows, points = self.context.rows, self.best.tables[0] if points is None else points
        self.context.judge.submit(rows, points, torch.zeros_like(rows), (WRONG, WRONG_AND_ACCEPTED))


def fgsm(context: AttackContext) -> None:
    run, gradient = _Run(context), context.oracle.query(context.x, context.rows, context.goal.loss).gradient
    run.submit(run.ball.step(context.x, gradient, 1.0))


def pgd(context: AttackContext) -> None:
    run, count = _Run(context), context.config.steps
    steps: list[tuple[Loss | None, float]] = [*[(context.goal.loss, 2.5 / count)] * count, (None, 0.0)]
    projected_ascent(context.oracle, run.ball, context.rows, run.ball.random_point(context.generator), steps, run.see)
    run.submit()


def square(context: AttackContext) -> None:
    run = _Run(context)
    square_search(context.oracle, run.ball, context.rows, None, context.config.queries, WHOLE, run.see)
    run.submit()


def adaptive(context: AttackContext) -> None:
    """Ascent on a smoothed count that grows ever sharper, in a ball that starts too large and shrinks.

    Where no repair gives a gradient, Square takes its place.
    """
    run, steps = _Run(context), STEPS[context.config.effort]
    if oracle := _best_oracle(run):
        scales = _scales(oracle, context.x, context.rows)
        ranks = min(oracle.model.n_classes - 1, steps // _STEPS_A_RANK)
        targets = target_classes(oracle, run.ball, context.rows, ranks) if ranks > 1 else None
        _anneal(run, oracle, scales, targets, steps - (0 if targets is None else 3 * ranks // 2))
        if context.labels.shape[1] <= _FEW_ELEMENTS and run.goal.aimed == WRONG:
            add_cheapest(oracle, run.ball, context.rows, run.best, steps // 3, run.see)
    else:
        context.counter.flag("no_gradient", context.rows)
        square_search(context.oracle, run.ball, context.rows, None, _QUERIES_A_STEP * steps, WHOLE, run.see)
    run.submit()


def _scales(oracle: ModelOracle, x: Tensor, rows: Tensor) -> Tensor:
    """[n, 2]: the mean size of each sample's margins, in class scores and in log-probabilities."""

    def sizes(outputs: Outputs) -> Tensor:
        model, raw, labels = outputs[:3]
        both = (
            margins(scores, labels).nan_to_num(0.0).abs() for scores in (model.class_scores(raw), model.log_probs(raw))
        )
        return torch.stack([(own * (labels >= 0)).sum(1) / (labels >= 0).sum(1).clamp_min(1) for own in both], 1)

    return oracle.values(x, rows, sizes, oracle.fresh_draws()).clamp_min(1e-12)


def _anneal(run: _Run, oracle: ModelOracle, scales: Tensor, targets: Tensor | None, steps: int) -> None:
    ball, rows, x = run.ball, run.context.rows, run.context.x
    direction = torch.zeros_like(x)
    for step in range(steps):
        done = step / steps
        follows_answers = done > 0.6 and oracle.model.trusted_gradients
        width = _FIRST_WIDTH * (_LAST_WIDTH / _FIRST_WIDTH) ** done
        widths, aims = width * scales[:, int(follows_answers)], targets if done < _TARGETED else None
        response = oracle.query(x, rows, run.goal.smooth_count(widths, follows_answers, aims))
        if not step or done > 0.5 + 1 / steps:
            run.see(rows, x, response)
        direction = _MOMENTUM * direction + unit_length(response.gradient)
        wider = replace(ball, radius=ball.radius * (1 + _WIDER * max(0.0, 1 - 2 * done)))
        x = wider.step(x, direction, _FIRST_STEP * (1 + math.cos(math.pi * done)) / 2)
    run.see(rows, x, oracle.query(x, rows))


def _best_oracle(run: _Run) -> ModelOracle | None:
    """That of the repair whose short run on a few samples does most harm. None if no gradient moves them."""
    context = run.context
    if context.oracle.model.trusted_gradients:
        return context.oracle
    repairs = [] if context.oracle.model.is_black_box else repairs_of(context.oracle, context.x[:1])
    rows, found = context.rows[:_TRIAL_SAMPLES], []
    for remedies, oracle in repairs:
        loss = run.goal.smooth_count(_scales(oracle, context.x[rows], rows)[:, 0], False)
        steps = [(loss, 0.5)] * (_TRIAL_STEPS if len(repairs) > 1 else 1)
        if ((end := projected_ascent(oracle, run.ball[rows], rows, context.x[rows], steps)) != context.x[rows]).any():
            found.append((float(oracle.query(end, rows).margin.sum()), remedies, oracle))
    if not found:
        return None
    _, remedies, oracle = max(found, key=lambda trial: trial[0])
    for remedy in remedies:
        context.counter.flag(remedy, context.rows)
    return oracle


ATTACKS = {
    attack.name: attack
    for attack in (
        Attack("fgsm", fgsm, passes=lambda *_: 3),
        Attack("pgd", pgd, passes=lambda config, _: 2 * config.steps + 2, reads=("steps",)),
        Attack("square", square, passes=lambda config, _: config.queries, reads=("queries",)),
        Attack("adaptive", adaptive, passes=lambda config, _: 2 * STEPS[config.effort], reads=("effort",)),
    )
}
REFERRAL = replace(ATTACKS["adaptive"], name="adaptive@accepted")
"""It aims at elements that are wrong and accepted."""
