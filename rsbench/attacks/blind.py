"""Attacks that follow neither the model's gradients nor its scores."""

from rsbench.attacks import objectives
from rsbench.attacks.arena import Arena
from rsbench.core.threat import unit_length

CORNERS = 10


def noise(arena: Arena) -> None:
    """Random corners of the ball: the floor that any attack must beat."""
    for level in range(len(arena.grid)):
        for _ in range(CORNERS):
            rows, levels = arena.unbroken_at(level)
            if len(rows):
                points = arena.balls(rows, levels).random_corner(arena.generator)
                arena.offer(rows, points, levels, arena.target.look(points, rows).lead)
        arena.flush()


def transfer(arena: Arena) -> None:
    """Momentum ascent on a surrogate (Dong et al. 2018). The model sees one point a sample and ε.

    It does not stop when the surrogate is fooled, since points just past one boundary seldom pass another.
    """
    assert arena.surrogate is not None
    objective, steps = objectives.log_odds(arena.labels), arena.knobs.steps
    for level in range(len(arena.grid)):
        rows, levels = arena.unbroken_at(level)
        if not len(rows):
            return
        balls = arena.balls(rows, levels)
        x, heading = balls.origin, balls.origin * 0
        for _ in range(steps):
            heading += unit_length(arena.surrogate.look(x, rows, objective).gradient)
            x = balls.step(x, heading, 2.5 / steps)
        arena.judge.submit(rows, x, levels)
