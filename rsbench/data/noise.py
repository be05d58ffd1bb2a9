"""Label noise."""

from dataclasses import replace

import torch

from rsbench.core.choices import NoiseKind
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import Split


def with_label_noise(split: Split, n_classes: int, share: float, kind: NoiseKind, seed: int) -> Split:
    """Exactly that ``share`` of the labels become wrong: any other class, or if ``asymmetric``, the next one."""
    if not share:
        return split
    generator = make_generator("label noise", seed)
    rows = torch.randperm(len(split), generator=generator)[: round(share * len(split))]
    shift = torch.randint(1, n_classes, rows.shape, generator=generator) if kind == "uniform" else 1
    return replace(split, labels=split.labels.index_put((rows,), (split.labels[rows] + shift) % n_classes))
