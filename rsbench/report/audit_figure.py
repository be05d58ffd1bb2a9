"""The audit's figure: for each model, what PGD reports, its gradients, and a direction that it did not find."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from rsbench.core.intervals import wilson
from rsbench.masking.evidence import Evidence
from rsbench.report.audit import VERDICTS, ModelAudit
from rsbench.report.figures import canvas, png_and_pdf
from rsbench.report.layout import display_name
from rsbench.report.tables import NORM_NAMES

_REPORTED, _DEAD = "C1", "C3"


def audit_figure(findings: Sequence[ModelAudit], grid: Sequence[Fraction], norm: str) -> dict[str, bytes]:
    """A row for the first seed of each model that was audited."""
    first = {finding.model: finding for finding in reversed(findings) if finding.evidence}
    if not first:
        return {}
    with canvas(11.5, 2.9 * len(first)) as figure:
        rows = figure.subfigures(len(first), squeeze=False)[:, 0]
        for row, (name, finding) in zip(rows, sorted(first.items()), strict=True):
            assert finding.evidence
            verdict, (left, middle, right) = finding.verdict, row.subplots(1, 3)
            cause = f" ({verdict.cause})" if verdict.cause else ""
            row.suptitle(
                f"{display_name(name)}, seed {finding.seed}: {VERDICTS[verdict.word]}{cause}", fontweight="bold"
            )
            (_accuracies if len(grid) > 2 else _bars)(left, finding.evidence, grid, norm)
            _gradient_norms(middle, finding.evidence)
            _path(right, finding.evidence)
        return png_and_pdf(figure, "audit")


def _accuracies(axis: Any, evidence: Evidence, grid: Sequence[Fraction], norm: str) -> None:
    attacked, eps = evidence.attacked, np.array(grid, float)
    curves = {
        f"reported ({attacked.attack})": (attacked.record.attacks[attacked.attack].broken, _REPORTED),
        "corrected": (attacked.record.ledger.broken(grid), "black"),
    }
    for label, (broken, colour) in curves.items():
        correct = (~broken).sum(0)
        axis.plot(eps, 100 * correct / len(broken), color=colour, marker=".", label=label)
        low, high = wilson(correct, len(broken))
        axis.fill_between(eps, 100 * low, 100 * high, color=colour, alpha=0.15, linewidth=0)
    axis.axvline(eps[attacked.level], color="grey", linestyle=":", linewidth=1, label="ε of the verdict")
    if dead := 100 * evidence.symptoms.dead.mean():
        axis.axhline(dead, color=_DEAD, linestyle="--", linewidth=1, label=f"no gradient: {dead:.1f}%")
    axis.set(ylim=(-3, 103), xlabel=f"{NORM_NAMES[norm]} ε", ylabel="accuracy (%)")
    axis.locator_params("x", nbins=5)
    axis.legend(fontsize=8)


def _bars(axis: Any, evidence: Evidence, grid: Sequence[Fraction], norm: str) -> None:
    """For a single ε."""
    attacked = evidence.attacked
    heights = 100 * np.mean([attacked.right, attacked.reported, attacked.unbroken], axis=1)
    names = "clean", f"reported ({attacked.attack})", "corrected"
    axis.bar_label(axis.bar(names, heights, color=["grey", _REPORTED, "black"]), fmt="%.1f")
    axis.set(ylim=(0, 110), xlabel=f"{NORM_NAMES[norm]} ε = {float(grid[-1]):.4g}", ylabel="accuracy (%)")


def _gradient_norms(axis: Any, evidence: Evidence) -> None:
    """Dead gradients get a bar of their own, left of the logarithmic scale."""
    from matplotlib.ticker import MaxNLocator

    symptoms, attacked = evidence.symptoms, evidence.attacked
    alive, weight = attacked.right & ~symptoms.dead, 100 / len(symptoms.dead)
    logs = np.log10(symptoms.gradient_norm[alive])
    edges = np.histogram_bin_edges(logs, 20)
    axis.hist(logs, edges, weights=np.full(len(logs), weight), color="C0")
    width, ticks = edges[1] - edges[0], MaxNLocator(5, steps=[1, 2, 5]).tick_values(edges[0], edges[-1])
    ticks = [tick for tick in ticks if edges[0] <= tick <= edges[-1] and len(logs)]
    axis.bar(edges[0] - 4 * width, weight * symptoms.dead.sum(), 2 * width, color=_DEAD)
    axis.set_xticks([edges[0] - 4 * width, *ticks], ["none", *(f"{tick:g}" for tick in ticks)])
    if plateau := 100 * attacked.plateau:
        axis.axhline(plateau, color=_REPORTED, linestyle="--", linewidth=1, label=f"plateau: {plateau:.1f}%")
        axis.legend(fontsize=8, loc="center right")
    axis.set(xlabel="log₁₀ of the norm of the loss's gradient", ylabel="samples (%)")


def _path(axis: Any, evidence: Evidence) -> None:
    loss, margin = evidence.path
    if not len(loss):
        axis.text(0.5, 0.5, "no adversarial example to show", ha="center", transform=axis.transAxes)
        axis.axis("off")
        return
    share, other = np.linspace(0, 1, loss.shape[1]), axis.twinx()
    axis.plot(share, loss.T, color=_REPORTED, linewidth=1, alpha=0.7)
    other.plot(share, margin.T, color="black", linewidth=0.8, alpha=0.5)
    other.axhline(0, color="black", linestyle=":", linewidth=0.8)
    other.spines.right.set_visible(True)
    other.set_ylabel("class scores' margin (wrong above 0)")
    axis.set_ylabel(f"loss of {evidence.attacked.attack}", color=_REPORTED)
    axis.set_xlabel(f"from {len(loss)} samples to their adversarial examples")
