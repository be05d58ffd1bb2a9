"""The white-box attacks that people conventionally run, and ``margin``, which saturation does not stop."""

from dataclasses import replace
from fractions import Fraction

import torch

from rsbench.attacks import losses
from rsbench.attacks.ascent import Steps, cosine, projected_ascent
from rsbench.attacks.context import AttackContext, Callback

PUBLISHED_STEPS = 10
PUBLISHED_STEP = Fraction(1, 255)


def fgsm(context: AttackContext) -> None:
    """One step of ε on the cross-entropy (Goodfellow et al. 2015). One gradient serves every ε."""
    rows = context.rows
    gradient = context.oracle.query(context.x, rows, losses.cross_entropy).gradient
    for level in range(len(context.grid)):
        points = context.threat(rows, level).step(context.x, gradient, 1.0)
        context.judge.submit(rows, points, torch.full_like(rows, level))


def pgd_own(context: AttackContext, step: Fraction | None = None) -> None:
    """The RS-NN paper's protocol: 10 steps on the model's own loss, with no EOT. Only the last iterate counts.

    The paper's ``step`` is 1/255, which reaches no further than 10/255. Without one it is ε/4, which reaches any ε.
    With one, the steps that a ball does not yet constrain serve all larger ε too.
    """
    oracle, rows, x, taken = replace(context.oracle, eot_draws=1), context.rows, context.x, 0
    gradient = oracle.query(x, rows, losses.own_loss).gradient
    if not (oracle.model.random or oracle.model.depends_on_batch):  # where the gradient is zero, no step will move
        moves = gradient.flatten(1).any(1)
        rows, x, gradient = rows[moves], x[moves], gradient[moves]
    for level, eps in enumerate(context.grid.eps if len(rows) else ()):
        threat, size = context.threat(rows, level), float(step / eps) if step else 0.25
        while step and taken < min(eps // step, PUBLISHED_STEPS - 1):
            x, taken = threat.step(x, gradient, size), taken + 1
            gradient = oracle.query(x, rows, losses.own_loss).gradient
        steps = [(losses.own_loss, size)] * (PUBLISHED_STEPS - 1 - taken)
        points = projected_ascent(oracle, threat, rows, threat.step(x, gradient, size), steps)
        context.judge.submit(rows, points, torch.full_like(rows, level))


def pgd(context: AttackContext, loss: losses.Loss = losses.cross_entropy, see: Callback | None = None) -> None:
    """From a random start, in steps of 2.5ε/steps (Madry et al. 2018)."""
    _sweep(context, [(loss, 2.5 / context.config.steps)] * context.config.steps, see)


def margin(context: AttackContext) -> None:
    """The margin of the class scores from a random start, in steps that fall from ε to 0."""
    _sweep(context, cosine(context.goal.loss, context.config.steps))


def _sweep(context: AttackContext, steps: Steps, see: Callback | None = None) -> None:
    for rows, levels in context.unbroken():
        context.ascend(rows, levels, context.threat(rows, levels).random_point(context.generator), steps, see)
