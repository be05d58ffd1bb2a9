"""What the benchmarks share: their flags, test images, a pass counter that trusts no attack, and their output."""

import argparse
import json
import os
import platform
from fractions import Fraction
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import nn
from torchvision.transforms import Normalize

from benchmarks.support import networks
from rsbench.attacks.adaptive.cascade import adaptive
from rsbench.attacks.attack import Attack, run_attack
from rsbench.attacks.context import AttackConfig
from rsbench.attacks.deployed import DeployedModel
from rsbench.core.classifier import Classifier
from rsbench.core.compute import Batcher, default_batch_size
from rsbench.core.seeds import make_generator
from rsbench.data.dataset import as_pixels
from rsbench.data.load import load_dataset
from rsbench.models.external.examine import examine
from rsbench.models.external.loaders import build
from rsbench.models.external.spec import ModelSpec
from rsbench.threats import NORMS
from rsbench.threats.base import ThreatGrid

_PACKAGES = ("rsbench", "torch", "torchattacks", "adversarial-robustness-toolbox", "pyautoattack", "umap-learn")


class Case(NamedTuple):
    network: str
    norm: str
    eps: str
    n: int


def parser(description):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--mnist", default="mnist", help="MNIST, in any form that rsbench's --data takes")
    flags.add_argument("--cifar10", default="cifar10", help="CIFAR-10, likewise")
    flags.add_argument("--cifar100", default="cifar100", help="CIFAR-100, likewise")
    flags.add_argument("--imagenet", help="photographs of 224 × 224 pixels with ImageNet's labels, likewise")
    flags.add_argument("--data-root", type=Path, default=Path("data"))
    flags.add_argument("--reference", help="a .py file with a factory for each published network")
    flags.add_argument("--cache", type=Path, default=Path("runs/benchmarks"), help="for the networks trained here")
    flags.add_argument("--out", type=Path, default=Path("results/benchmarks"))
    return flags


def dataset(flags, network):
    """A network's name starts with that of its data."""
    return load_dataset(getattr(flags, network.partition("_")[0]), flags.data_root)


def load(flags, network, n, first=0):
    """(the network, test images, their labels)."""
    data = dataset(flags, network)
    if network.endswith("_half_masked"):
        module = networks.HalfMasked(load(flags, network.removesuffix("_half_masked"), n)[0]).eval()
    elif network.endswith("_noise_off"):
        module = load(flags, network.removesuffix("_noise_off"), n)[0]
        scales = {name: 0 * value for name, value in module.state_dict().items() if name.endswith("alpha_w")}
        module.load_state_dict(scales, strict=False)
    elif network == "imagenet_resnet18":
        built = build("timm:resnet18.a1_in1k", pretrained=True)
        module = nn.Sequential(Normalize(built.mean, built.std), built.module).eval()
    elif network in networks.RECIPES:
        module = networks.trained(network, data, flags.cache)
    elif flags.reference:
        module = build(f"{flags.reference}:{network}", pretrained=True).module.eval()
    else:
        raise SystemExit(f"{network} is a published network. Give its factory with --reference.")
    test = data.test[first : first + n]
    return module, as_pixels(test.images()), test.labels


class Counted(nn.Module):
    """Counts each sample's forward and backward passes."""

    def __init__(self, module):
        super().__init__()
        self.module, self.forwards, self.backwards, self.calls = module, 0, 0, 0
        self.eval()

    def forward(self, x):
        outputs = self.module(x)
        self.forwards, self.calls = self.forwards + len(x), self.calls + 1
        if outputs.requires_grad:
            outputs.register_hook(self._count_backwards)
        return outputs

    def _count_backwards(self, gradient):
        self.backwards += len(gradient)

    @property
    def passes(self):
        return self.forwards + self.backwards


def survivors(module, x, y, points, norm, eps):
    """[n] bool, for a peer's points. One outside the ball breaks nothing; peers get a little room for rounding."""
    inside = ThreatGrid(NORMS[norm], (Fraction(eps) * Fraction(10_001, 10_000),)).contains(points, x)
    with torch.no_grad():
        return (module(x).argmax(1) == y) & ~(inside & (module(points).argmax(1) != y))


def cascade(module, x, y, case, seed, schedule=None, proposer=None, repair=True):
    """What ``evaluate`` runs for one shard, with the inner details that it does not report.

    ``proposer`` takes the place of the fused copy that the attack queries.
    """
    model = module if isinstance(module, Classifier) else examine(module, ModelSpec(), x[:4], int(y.max()) + 1).model
    model.trusted_gradients = not repair
    right = model.predict(x).classes == y
    attack = Attack("adaptive", lambda context: adaptive(context, schedule))
    generator, grid = (
        make_generator(seed, attack.name, case.norm, 0),
        ThreatGrid(NORMS[case.norm], (Fraction(case.eps),)),
    )
    deployed = DeployedModel(model, 16, Batcher(default_batch_size(x.device)), x[:4])
    if proposer:
        deployed.proposer = proposer
    return run_attack(attack, deployed, x[right], y[right], grid, AttackConfig(), generator)


def write(flags, name, rows):
    table = pd.DataFrame(rows)
    flags.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(flags.out / f"{name}.csv", index=False)
    machine = {"processor": platform.machine(), "cores": os.cpu_count(), "threads": torch.get_num_threads()}
    machine |= {"vectors": torch.backends.cpu.get_cpu_capability(), "python": platform.python_version()}
    machine |= {package: found.version for package in _PACKAGES for found in metadata.distributions(name=package)}
    (flags.out / f"{name}.json").write_text(json.dumps(machine, indent=2) + "\n")
    return table


def report(flags, name, rows):
    print(write(flags, name, rows).to_string(index=False), flush=True)
