"""A probe of a second or two: how fast a model runs, how much memory it takes, and how soon its images break."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from rsbench.attacks.counter import QueryCounter
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.goals import MISCLASSIFICATION
from rsbench.attacks.oracle import EOT_DRAWS, ModelOracle, Response
from rsbench.core.classifier import margin_against
from rsbench.core.compute import Batcher, full_precision
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Split, as_pixels
from rsbench.threats import ThreatGrid

_COPIES = 12  # of a shard's pixels, which an attack holds at once
_LONG_ENOUGH = 0.15  # seconds, for one batch
_FIRST_BATCH = 4
_UNTRAINED = 0.9, 0.5  # shares of the images: right when clean, and unbroken at each ε


@dataclass(frozen=True)
class Throughput:
    """Times are of one pass of one image, with an attack's own arithmetic."""

    seconds: float
    overhead: float
    """What a pass of any batch takes besides."""
    weights: int
    activations: int
    """Bytes that a backward pass keeps for one image."""
    right: float
    unbroken: float
    """The share of the images that a linear guess leaves unbroken, as a mean over the ε."""
    unbroken_at_first: float


@dataclass
class Workload:
    """The passes that a stage has still to make through one model."""

    throughput: Throughput
    deployed: DeployedModel
    shard: Split
    passes: float = 0.0
    calls: float = 0.0
    """Passes of a whole batch, however few samples are left in it."""
    witnesses: float = 0.0

    def add(self, each: float, samples: float, share: float = 1.0) -> None:
        """``each`` passes for the samples that stay to the end, and on average that ``share`` of them."""
        each *= EOT_DRAWS if self.deployed.model.random else 1
        self.passes += each * samples * share
        self.calls += each * math.ceil(samples * share / self.deployed.batcher.size)

    def totals(self) -> tuple[int, float, int, int]:
        """(passes, seconds, memory, disk)."""
        speed, n, image = self.throughput, len(self.shard), 4 * self.shard[:1].images().numel()
        memory = 2 * speed.weights + 2 * speed.activations * min(n, self.deployed.batcher.size) + _COPIES * n * image
        seconds = self.passes * speed.seconds + self.calls * speed.overhead
        return round(self.passes), seconds, memory, round(self.witnesses * image)


def timed(work: Callable[[int], object], most: int, device: torch.device) -> tuple[float, float, int]:
    """(seconds for each image, seconds for each call, the last batch) of ``work(batch)``, as the batch grows."""

    def once(count: int) -> float:
        started = time.perf_counter()
        work(count)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - started

    first = count = min(_FIRST_BATCH, most)
    once(first)
    small = large = once(first)
    while count < most and large < _LONG_ENOUGH:
        count = min(most, 4 * count)
        large = min(once(count), once(count))
    each = max((large - small) / (count - first), large / count / 2) if count > first else large / count
    return each, max(0.0, small - each * first), count


def measure_throughput(
    deployed: DeployedModel, test: Split, grid: ThreatGrid | None = None, is_trained: bool = False
) -> Throughput:
    assert deployed.probe is not None
    device = deployed.probe.device
    sample, model, kept = test[: deployed.batcher.size], deployed.model, []
    responses: dict[int, Response] = {}
    x, labels = as_pixels(sample.images(), device), sample.labels.to(device)
    rows = torch.arange(len(x), device=device)

    def step(count: int) -> None:
        responses[count] = oracle.query(x[:count], rows[:count], MISCLASSIFICATION.loss)
        if grid:
            grid.around(x[:count]).step(x[:count], responses[count].gradient, 1.0)

    def note(saved: Tensor) -> Tensor:
        kept.append(0 if saved.is_leaf else saved.nbytes)
        return saved

    with full_precision(device), torch.no_grad():
        oracle = ModelOracle(
            deployed.proposer, labels, deployed.batcher, QueryCounter(len(x), device), make_generator()
        )
        each, call, count = timed(step, len(x), device)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            replace(oracle, batcher=Batcher(1)).query(x[:1], rows[:1], MISCLASSIFICATION.loss)
    (margin, scores, gradient), passes, (right, unbroken) = responses[count], 2 * oracle.draws_per_query, _UNTRAINED
    at_first = right
    if is_trained and grid:
        slope = (gradient * grid.around(x[:count]).steepest(gradient, x[:count])).flatten(1).sum(1)
        distance = (-margin_against(scores, labels[:count]) / slope).nan_to_num(0.0).cpu()
        right = float((margin < 0).float().mean())
        shares = (distance[:, None] > torch.tensor([*map(float, grid.eps)])).float().mean(0)
        unbroken, at_first = float(shares.mean()), float(shares[0])
    weights = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
    return Throughput(each / passes, call / passes, weights, sum(kept), right, unbroken, at_first)
