"""The stages by name. Each is also a command. This file imports none of them, so that ``--help`` is quick."""

import re
from importlib import import_module
from typing import Any, NamedTuple


class Registered(NamedTuple):
    location: str
    """``module:Class`` in `rsbench.stages`."""
    summary: str
    sections: str = ""
    """The sections of `rsbench.config.sections` that give its flags, beside those that all commands have.
    Without any, they are those of its class's ``section``."""
    in_run: bool = False
    """Whether ``rsbench run`` includes it. That runs them in this order, so the audit sees every break."""
    shares_flags: bool = True
    """If not, it takes only its ``sections`` and the settings that name it among their uses."""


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
        "Execution",
        shares_flags=False,
    ),
    "active": Registered(
        "active:ActiveStage", "Simulate active learning: which samples are worth a label?", "ActiveLearning"
    ),
}
RUN, PREDICT = "run", "predict"
ELEMENTS = "elements"
"""The stage that takes the place of the evaluations for masks and for several labels. It is no command."""
_OF_ELEMENTS = {ELEMENTS: "elements:ElementStage", "train": "elements:ElementTrainStage"}
_SHARED = ("Data", "Models", "ImageFiles")


def stage_type(name: str, of_elements: bool = False) -> Any:
    location = _OF_ELEMENTS[name] if of_elements and name in _OF_ELEMENTS else STAGES[name].location
    module, _, kind = location.partition(":")
    return getattr(import_module(f"rsbench.stages.{module}"), kind)


def _sections_of(command: str) -> list[Any]:
    if command == PREDICT:
        return ["Rejection", "Selection", *_SHARED, "ExternalModel"]
    found: list[Any] = []
    for name, stage in STAGES.items():
        if name == command or (command == RUN and stage.in_run):
            found += stage.sections.split() or filter(None, [stage_type(name).section, "ExternalModel"])
    if command == RUN:
        found.append("Stages")
    return (
        [*found, *_SHARED, "Training", "Budgeting", "Execution"]
        if command == RUN or STAGES[command].shares_flags
        else found
    )


def settings_of(command: str) -> dict[str, dict[str, Any]]:
    """The fields that it takes, under their titles in its help. ``NAME_eps`` and ``NAME_limit`` go without the name."""
    from rsbench.config import sections
    from rsbench.config.fields import traits_of

    every = sections.AllSections.model_fields
    groups = {"Settings": {name: field for name, field in every.items() if command in traits_of(field).uses}}
    seen = set(groups["Settings"])
    for section in (getattr(sections, one) if isinstance(one, str) else one for one in _sections_of(command)):
        prefix = f"{command}_" if f"{command}_eps" in section.model_fields else ""
        fields = {name.removeprefix(prefix): field for name, field in section.model_fields.items()}
        title = re.sub("(?<=.)([A-Z])", r" \1", section.__name__).capitalize()
        groups.setdefault(title, {}).update({name: field for name, field in fields.items() if name not in seen})
        seen |= fields.keys()
    return groups
