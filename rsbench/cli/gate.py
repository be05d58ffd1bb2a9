"""The exit status of a command that has done its work."""

from typing import Any

import click

from rsbench.core.errors import InputError
from rsbench.report.audit import Audit
from rsbench.report.paper.releases import compare_releases
from rsbench.report.tables import eps_label

FAILED, GATE_FAILED = 1, 3


def status_between(folders: tuple[str, ...]) -> int:
    if len(folders) != 2:
        raise InputError(f"--fail-if-worse takes two run folders, the old and then the new, not {len(folders)}.")
    findings = compare_releases(*folders)
    click.echo("\n".join(sentence for sentence, _ in findings))
    return GATE_FAILED if any(fails for _, fails in findings) else 0


def exit_status(result: Any, is_strict: bool, least: float | None) -> int:
    """A gate passes only on finished work, for every model."""
    is_audit = isinstance(result, Audit)
    attacked, short = result.attacks if is_audit else result, False
    if least is not None and attacked:
        for model, value in attacked.worst_case[attacked.worst_case < least].items():
            short, eps = True, eps_label(attacked.accuracy["eps"].max())
            click.echo(f"{model} fails the gate: {value:.2%} at ε = {eps} is under {least:.2%}.", err=True)
    if short or (is_strict and not result.ok):
        return GATE_FAILED
    lacking = is_audit and (not attacked or result.verdicts["model"].nunique() > len(attacked.worst_case))
    if least is not None and (lacking or attacked.unfinished):
        click.echo("The gate is not passed, since not every model was attacked to the end.", err=True)
        return FAILED
    for model, share in attacked.untested.items() if least is not None else ():
        if attacked.worst_case[model] - share < least:
            click.echo(
                f"The gate is not passed, since no attack could move {share:.1%} of the samples of {model}. Add "
                "--attack adaptive.",
                err=True,
            )
            return FAILED
    is_short = not is_audit and any(" is left out. " in note for note in getattr(result, "notes", ()))
    return FAILED if is_short else 0
