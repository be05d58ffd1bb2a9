"""Follows one RS-NN through its training: how many test images saturate, and what each attack then reports."""

import copy
from pathlib import Path

import torch

from benchmarks.support import harness
from rsbench.attacks.attack import run_attack
from rsbench.attacks.deployed import DeployedModel
from rsbench.attacks.registry import ATTACKS
from rsbench.config.request import Request
from rsbench.core.seeds import derive_seed, make_generator
from rsbench.data.dataset import as_pixels
from rsbench.models.competitor import Role
from rsbench.pipeline.command import Command, Needs
from rsbench.pipeline.context import Context

STUDY = Path("results/cifar10-pretrained")
RECIPES = {"published": {}, "unclipped": {"options": {"rsnn": {"clipped": False}}}}


def saturation(model, inputs, labels):
    """The shares that are right, and that are right with no gradient in the loss."""
    moving = inputs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model.loss(model(moving), labels).sum(), moving)
    right = model.predict(inputs).classes == labels
    return right.double().mean().item(), (right & ~gradient.flatten(1).any(1)).double().mean().item()


def attacked(context, model, test, eps):
    x, labels = as_pixels(test.images(), context.device), test.labels.to(context.device)
    deployed, settings = DeployedModel(model, 1, context.batcher), context.settings
    right, survives = deployed.log_probs(x).argmax(1) == labels, {}
    for name in ("pgd-published", "adaptive"):
        arguments = settings.grid(eps), settings.attack_config, make_generator(0, name, settings.norm, 0)
        survives[name] = ~run_attack(ATTACKS[name], deployed, x[right], labels[right], *arguments).broken[:, 0]
    survives["worst-case"] = survives["pgd-published"] & survives.pop("adaptive")
    return {name: int(rows.sum()) / len(test) for name, rows in survives.items()}


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--recipe", choices=RECIPES, default="published")
    parser.add_argument("--attack-after", type=int, nargs="+", default=[2, 10, 25, 50, 200], metavar="EPOCH")
    parser.add_argument("--eps", default="0.03")
    parser.set_defaults(out=STUDY, cache=Path("runs/cifar10-pretrained"))
    flags = parser.parse_args()
    given = {"data": flags.cifar10, "data_root": str(flags.data_root), "model": "rsnn"}
    given |= RECIPES[flags.recipe] | {"epochs": max(flags.attack_after)}  # the rate is constant, so epochs only stop it
    context = Context.of(Command("train", Request(given, flags.cache, STUDY / "settings.toml", forget=True)), Needs())
    cache, role = context.checkpoints, Role("rsnn", "rsnn")
    model, test, n = cache.untrained(role, 0), cache.dataset.test, context.settings.limit
    inputs, labels = as_pixels(cache.inputs(model, test).images(), context.device), test.labels.to(context.device)
    trainer = cache.trainer(model, cache.inputs(model, cache.train), derive_seed(0, role.name, role.member))
    rows = []
    for epoch, _ in enumerate(trainer.epochs("Training rsnn"), start=1):
        clean, saturated = saturation(model, inputs[:n], labels[:n])
        rows.append({"epoch": epoch, "n": n, "clean": clean, "saturated": saturated})
        if epoch in flags.attack_after:
            rows[-1] |= dict(zip(("clean_all", "saturated_all"), saturation(model, inputs, labels), strict=True))
            rows[-1] |= attacked(context, copy.deepcopy(model).requires_grad_(False), test[:n], flags.eps)
            print(rows[-1], flush=True)
    harness.report(flags, f"by-epoch-{flags.recipe}", rows)
