"""What budgeting needs from a pretrained network: features of training images, and held-out probabilities."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsbench.core.compute import Batcher, full_precision
from rsbench.core.errors import InputError
from rsbench.core.progress import progress_bar
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Split, as_pixels
from rsbench.models.backbones import Standardise, timm_model

MIN_SAMPLES = 8
MAX_CLASSES = 5_000
_EMBEDDED = {"umap": 5_000, "tsne": 2_000, "pca": 5_000}
_EMBEDDED_PER_CLASS = 20  # at least: a Gaussian in 3-D has nine parameters
_HELD_OUT = 10_000
_MAX_ENLARGEMENT = 4  # a tiny image gains nothing from the full 224 pixels, and would cost many times more


def check_size(train: Split, n_classes: int) -> None:
    if len(train) < MIN_SAMPLES or n_classes > MAX_CLASSES:
        raise InputError(
            f"Budgeting takes at least {MIN_SAMPLES} training samples and at most {MAX_CLASSES} classes, not "
            f"{len(train)} and {n_classes}. Use other data, or leave the random-set models out of --model."
        )


def samples(train: Split, validation: Split, n_classes: int, embedding: str) -> tuple[Split, Split]:
    """Stratified samples: (training images to embed, validation images to measure confusion on)."""

    def first_of_each_class(split: Split, total: int) -> Split:
        return split[np.flatnonzero(split.rank_in_class() < math.ceil(total / n_classes))]

    embedded = max(_EMBEDDED[embedding], _EMBEDDED_PER_CLASS * n_classes)
    return first_of_each_class(train, embedded), first_of_each_class(validation, _HELD_OUT)


@torch.no_grad()
def extract(network: Callable[[Tensor], Tensor], split: Split, device: torch.device, batcher: Batcher) -> Tensor:
    """The network's outputs for a split, [n, D] on the CPU."""
    with progress_bar("Extracting features", len(split)) as bar, full_precision(device):

        def run(x: Tensor) -> Tensor:
            outputs = network(x).float().cpu()
            bar.update(len(x))
            return outputs

        return split.map(run, device, batcher)


@torch.no_grad()
def of_elements(network: Callable[[Tensor], Tensor], split: Split, device: torch.device) -> tuple[Tensor, Tensor]:
    """(the network's rows, their labels) of scored elements that are drawn evenly from the samples."""
    generator, found, labels = make_generator("elements"), [], []
    for sample in (split[row : row + 1] for row in range(len(split))):
        targets = sample.targets().flatten()
        scored = (targets >= 0).nonzero()[:, 0]
        chosen = scored[torch.randperm(len(scored), generator=generator)[: math.ceil(_HELD_OUT / len(split))]]
        with full_precision(device):
            found.append(network(as_pixels(sample.images(), device)).float().cpu()[chosen])
        labels.append(targets[chosen])
    return torch.cat(found), torch.cat(labels)


class TimmExtractor(nn.Module):
    """A pretrained timm model's penultimate features, for pixels in [0, 1] of ``shape``."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        if shape[0] not in (1, 3):
            raise InputError(f"timm:{name} takes grey or RGB images, not {shape[0]} channels. Use --extractor cnn.")
        self.net = timm_model(name, pretrained=True, num_classes=0)
        config: Any = self.net.pretrained_cfg
        self.standardise = Standardise(config["mean"], config["std"])
        self.size = config["input_size"][1]
        if not config.get("fixed_input_size"):
            smallest = (config.get("min_input_size") or (3, 64, 64))[1]
            self.size = min(self.size, max(smallest, _MAX_ENLARGEMENT * max(shape[1:])))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, (self.size, self.size), mode="bilinear", antialias=x.shape[-1] > self.size)
        return self.net(self.standardise(x).contiguous(memory_format=torch.channels_last))


def probe_probabilities(features: Tensor, labels: Tensor, held_out: Tensor, n_classes: int) -> Tensor:
    """[m, N]: the probabilities that a linear probe, fitted on ``features``, gives to ``held_out``."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    probe.fit(features.numpy(), labels.numpy())
    probs = torch.zeros(len(held_out), n_classes)
    probs[:, probe.classes_] = torch.from_numpy(probe.predict_proba(held_out.numpy())).float()
    return probs
