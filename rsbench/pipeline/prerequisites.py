"""Training and budgeting as units of work, which every stage may need."""

from collections.abc import Iterator

import numpy as np
import torch

from rsbench.attacks.deployed import DeployedModel
from rsbench.budgeting.choice import embedding_of
from rsbench.data.dataset import Split, as_pixels
from rsbench.execution.estimate import CostEstimate
from rsbench.execution.throughput import measure_throughput, timed
from rsbench.execution.units import Unit
from rsbench.models.competitor import Competitor, Role
from rsbench.pipeline.context import Context
from rsbench.runners.checkpoints import CheckpointCache, title
from rsbench.runners.focal_sets import EXTRACTOR

_EMBEDDING_SECONDS = {"umap": 3e-3, "tsne": 1e-2, "pca": 2e-4}  # for each sample; measured on two cores, not probed


def training_unit(context: Context, role: Role, seed: int) -> Unit:
    cache = context.checkpoints
    needs = [training_unit(context, part, seed) for part in cache.parts(role)]
    needs += features_units(cache)
    needs += [budget_unit(context)] if context.registry[role.competitor].uses_focal_sets else []
    return Unit(
        f"train {title(role)} (seed {seed})",
        lambda: cache.model(role, seed)[1],
        needs,
        lambda: cache.epochs_done(role, seed) is None,
        lambda: _training_cost(cache, role, seed),
    )


def features_units(cache: CheckpointCache) -> list[Unit]:
    """With a frozen backbone, so that several workers do not each extract the same features."""
    if (stored := cache.features) is None:
        return []
    splits = [split for split in (cache.train, cache.validation) if len(split)]

    def missing() -> int:
        return max(0, sum(map(len, splits)) - stored.count())

    def cost() -> Iterator[CostEstimate]:
        few, network = cache.train[:16], stored.backbone.to(cache.device).frozen_part
        with torch.no_grad():
            each = timed(lambda n: few[:n].map(network, cache.device, cache.batcher), len(few), cache.device)[0]
        if count := missing():
            size = 4 * stored.backbone.net_width * count
            yield CostEstimate("train", "", None, "features", count, count * each, size, size)

    return [Unit("features", lambda: [len(stored.of(split)) for split in splits], [], lambda: not missing(), cost)]


def budget_unit(context: Context) -> Unit:
    needs = [training_unit(context, *EXTRACTOR)] if context.budgeter.needs_cnn else features_units(context.checkpoints)
    return Unit("budget", context.budgeter.budget, needs, context.budgeter.is_stored, lambda: _budget_cost(context))


def _timing_batch(cache: CheckpointCache, model: Competitor) -> Split:
    few = cache.train[: cache.recipe.batch_size]
    if cache.features and not model.trains_on_pixels:  # any values will do
        values = torch.rand(len(few), cache.features.backbone.net_width, 1, 1, generator=torch.Generator())
        return Split(np.arange(len(few)), few.labels, values.__getitem__)
    return Split(np.arange(len(few)), few.labels, few.images().__getitem__)


def seconds_for_a_sample(cache: CheckpointCache, model: Competitor) -> float:
    """In one step of training, which changes ``model``."""
    few = _timing_batch(cache, model)
    trainer = cache.trainer(model.train(), few, 0, few if model.uses_outliers else None)
    rows = torch.arange(len(few), device=cache.device)
    each, call, _ = timed(lambda count: trainer.step(rows[:count], 0.0, torch.Generator()), len(few), cache.device)
    return each + call / len(few)


def _training_cost(cache: CheckpointCache, role: Role, seed: int) -> Iterator[CostEstimate]:
    if (done := cache.epochs_done(role, seed)) is None:
        return
    model, epochs = cache.untrained(role, 0), cache.recipe.epochs - done
    few = _timing_batch(cache, model)
    probe = as_pixels(few[:4].images(), cache.device)
    speed = measure_throughput(DeployedModel(model.eval(), 1, cache.batcher, probe), few)
    if parts := len(cache.parts(role)):
        passes, work, seconds = len(cache.train), "assemble", speed.seconds / parts**2 * len(cache.train)
    else:
        passes, work = 2 * len(cache.train) * epochs, f"{epochs} epochs"
        seconds = seconds_for_a_sample(cache, model) * passes / 2
    memory = 4 * speed.weights + 2 * speed.activations * min(len(few), cache.batcher.size)
    reads = cache.train, cache.validation
    yield CostEstimate("train", role.name, seed, work, passes, seconds, memory, speed.weights, reads)


def _budget_cost(context: Context) -> Iterator[CostEstimate]:
    cache, settings, embedding = context.checkpoints, context.settings, embedding_of(context.settings.method)
    if context.budgeter.is_stored():
        return
    seen, held_out = context.budgeter.samples()
    network = context.budgeter.timm_extractor() or cache.untrained(*EXTRACTOR).eval()
    with torch.no_grad():
        each = timed(lambda n: seen[:n].map(network, cache.device, cache.batcher), min(len(seen), 64), cache.device)[0]
    passes = 0 if context.budgeter.stored else len(seen) + len(held_out)
    seconds = passes * each + len(seen) * _EMBEDDING_SECONDS[embedding]
    yield CostEstimate("budget", "", None, settings.method, passes, seconds, 2**28, 2**18)
