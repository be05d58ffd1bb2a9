"""The stages by name. Each is also a command. This file imports none of them, so that ``--help`` is quick."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple


class Registered(NamedTuple):
    location: str
    """``module:Class`` in this package."""
    summary: str
    sections: str = ""
    """The sections of `rsbench.config.sections` that give its flags, beside those that all commands have.
    Without any, they are those of its class's ``section``."""
    in_run: bool = False
    """Whether ``rsbench run`` includes it. That runs them in this order, so the audit sees every break."""
    shares_flags: bool = True
    """If not, its ``sections`` are all the settings that it takes."""
    defaults: Mapping[str, Any] = {}
    """Where they differ from those of the other commands."""
    apart: tuple[str, ...] = ()
    """Settings that mean something else here, and are kept as ``STAGE_SETTING``."""


STAGES = {
    "budget": Registered("budget:BudgetStage", "Choose the sets of classes that random-set models use.", "Training"),
    "train": Registered("train:TrainStage", "Train the built-in models, and report their clean accuracy.", "Training"),
    "attack": Registered(
        "attack:AttackStage",
        "Measure accuracy under attack, over a grid of ε.",
        "Sweep Threat Search ExternalModel ClaimAndTime",
        in_run=True,
    ),
    "uncertainty": Registered(
        "uncertainty:UncertaintyStage",
        "Measure how well uncertainty warns, clean and under attack.\n\n"
        "It measures out-of-distribution (OoD) detection, calibration, and the rejection of wrong answers.",
        "Uncertainty Threat ExternalModel",
        in_run=True,
    ),
    "audit": Registered(
        "audit:AuditStage",
        "Check for gradient masking, and correct PGD's figure.\n\n"
        "Masked gradients make attacks fail on a model that is not robust. Each model gets a verdict and its cause.",
        "Audit Threat Search ExternalModel ClaimAndTime",
        in_run=True,
    ),
    "certify": Registered(
        "certify:CertifyStage",
        "Prove a lower bound on robust accuracy, beside the attacks' upper one.\n\n"
        "This is verification in the sense of the literature. To replay a run's adversarial examples, use "
        "'rsbench verify'.",
        "Certification Threat ExternalModel",
    ),
    "regress": Registered(
        "regress:RegressStage",
        "Compare regression models that know their uncertainty, clean and under attack.",
        "Regression Execution",
        shares_flags=False,
        defaults={
            **{"data": "diabetes", "test_share": 0.1, "steps": 20},
            **{"learning_rate": 0.02, "train_batch_size": 128, "batch_size": 8192},
        },
        apart=("model", "splits", "options"),
    ),
    "active": Registered(
        "active:ActiveStage",
        "Simulate active learning: which samples are worth a label?",
        "ActiveLearning ActiveTraining",
        defaults={"model": "edl", "train_batch_size": 32},
    ),
}
RUN = "run"


def stage_type(name: str) -> Any:
    module, _, kind = STAGES[name].location.partition(":")
    return getattr(import_module(f"{__name__}.{module}"), kind)
