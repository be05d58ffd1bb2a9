"""Proving one model's samples through the store, so that the work resumes sample by sample."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rsbench.attacks.attack import Attack, result_of
from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.judge import Judge
from rsbench.certification.choice import prover_for
from rsbench.certification.prover import METHODS
from rsbench.certification.smoothing import Smoothed
from rsbench.core.digest import digest
from rsbench.core.progress import progress_bar
from rsbench.core.seeds import make_generator
from rsbench.inputs.handles import probe_images
from rsbench.runners.attacks import AttackRunner
from rsbench.runners.stored_attacks import Shard
from rsbench.storage import keys

log = logging.getLogger(__name__)
BY_SOLVER = Attack("certify", print)
"""Is credited with the counterexamples of branch and bound and of MILP. It is never run."""
_SAVE_EVERY_SECONDS, _NOISY_COPIES = 10, 16
Work = Callable[[Shard, int, Tensor, Tensor], Sequence[float]]
"""Is given a shard, a row of it, that row's input [1, ...] and its label [1]."""


def _of_each_sample(
    runner: AttackRunner, kind: str, key: str, names: Sequence[str], work: Work, **card: str
) -> np.ndarray:
    """[len(names), n]. A sample that is still to do is stored as NaN."""
    tables = []
    with progress_bar(f"Certifying {runner.model.name}", len(runner.test)) as bar:
        for shard in runner.shards:
            namespace, table = (
                keys.of_proofs(runner.subject(shard), kind),
                torch.full((len(names), len(shard.split)), torch.nan).double(),
            )
            if stored := runner.store.get(namespace, key):
                table = torch.stack([stored.tensors[name] for name in names])
            todo, saved = table[0].isnan().nonzero()[:, 0].tolist(), time.monotonic()
            bar.update(len(shard.split) - len(todo))
            for row in todo:
                table[:, row] = table.new_tensor(work(shard, row, *runner.pixels(shard.split[row : row + 1])))
                bar.update(1)
                if row == todo[-1] or time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                    runner.store.put(namespace, key, card, dict(zip(names, table, strict=True)))
                    saved = time.monotonic()
            tables.append(table)
    return torch.cat(tables, 1).numpy()


def prove(runner: AttackRunner, seconds: float) -> None:
    """At every ε that is neither broken nor proved. `AttackRunner.read` gives the outcome."""
    prover = prover_for(runner.deployed.model, runner.test, runner.positive, runner.workspace.device)
    _discard_unless_of(runner, prover.key)
    known, grid, eps = runner.read([]), runner.positive, np.array(runner.positive.eps, float)
    starts, stops = (eps <= known.proved[:, None]).sum(1), (eps < known.ledger.eps[:, None]).sum(1)
    if left := int((starts < stops).sum()):
        log.info("%d samples are open. Each may take %g s; --timeout and --limit shorten that.", left, seconds)

    def work(shard: Shard, row: int, x: Tensor, label: Tensor) -> tuple[float, float]:
        if not (levels := range(starts[shard.rows][row], stops[shard.rows][row])):
            return 0, 0
        judge = Judge(runner.deployed, MISCLASSIFICATION, x, label, grid, QueryCounter(1, x.device))
        proof = prover.prove(x, int(label), grid, levels, seconds, partial(_submit, judge))
        if (broken := result_of(BY_SOLVER, judge, 0).broken).any():
            about = {"attack": BY_SOLVER.name, "eps": [*map(str, grid.eps)], "row": row, "timeout": seconds}
            runner.file(shard, about, {}, torch.tensor([row]), broken, judge.witnesses[:, 0], keeps_all=True)
        return (eps[proof.level], METHODS.index(proof.method)) if proof.method else (0, 0)

    _of_each_sample(
        runner, runner.settings.norm, keys.proofs(grid, seconds), ("proved", "method"), work, graph=prover.key
    )


def _discard_unless_of(runner: AttackRunner, graph: str) -> None:
    """A model that is edited in memory keeps its key if its outputs on the test samples stay the same."""
    for shard in (*runner.shards, *runner.overlapping):
        namespace = keys.of_proofs(runner.subject(shard), runner.settings.norm)
        if any(entry.card["graph"] != graph for entry in runner.store.entries(namespace)):
            runner.store.discard_namespace(namespace)


def _submit(judge: Judge, point: Tensor, level: int) -> bool:
    point = point.to(judge.x.dtype).to(judge.x.device)
    if not judge.grid.contains(point, judge.x, level).all():
        point = judge.grid.around(judge.x, level).project(point)
    return bool(judge.submit(judge.labels.new_zeros(1), point, judge.labels.new_tensor([level])).all())


def smooth(runner: AttackRunner, sigma: float, draws: int) -> np.ndarray:
    """[2, n]: the smoothed model's certified radius, and the smallest ε at which it is shown to be wrong."""
    grid, eps = runner.positive, np.array(runner.positive.eps, float)

    def work(shard: Shard, row: int, x: Tensor, label: Tensor) -> tuple[float, float]:
        generator = make_generator(runner.model.seed, "smoothing", int(shard.split.index[row]))
        model = Smoothed(runner.deployed, sigma, generator)
        if (radius := model.radius(x, int(label), draws)) <= 0 and model.is_wrong(x, int(label), len(grid) + 1):
            return -1, 0
        level = model.broken_at(x, int(label), grid, range(int((eps <= radius).sum()), len(eps)))
        return radius if radius > 0 else -1, np.inf if level is None else eps[level]

    key = digest([keys.proofs(grid, sigma, draws, runner.model.seed), _under_noise(runner, sigma)])
    return _of_each_sample(runner, "smoothing", key, ("radius", "broken_at"), work)


def _under_noise(runner: AttackRunner, sigma: float) -> Tensor | None:
    """What a user's model answers outside the range of the data. Its key covers only the inside."""
    if runner.model.is_competitor:
        return None
    x = probe_images(runner.dataset, runner.workspace.device).repeat_interleave(_NOISY_COPIES, 0)
    noise = torch.randn(x.shape, generator=make_generator("smoothing")).to(x)
    return (runner.deployed.log_probs(x + sigma * noise).nan_to_num(1, 1, 1) * 100).round() + 0
