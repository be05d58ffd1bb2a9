"""Sentences on what the table alone would hide."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from rsbench.attacks.adaptive.schedule import is_still_breaking
from rsbench.attacks.gradient import PUBLISHED_STEP, PUBLISHED_STEPS
from rsbench.attacks.ledger import Record
from rsbench.attacks.repair.repaired import REMEDIES
from rsbench.attacks.targeted import NEXT, PREFIX, RANDOM, is_targeted
from rsbench.core.intervals import wilson
from rsbench.report.statistics import is_collapsed
from rsbench.report.tables import eps_label

FAR_BELOW = 0.1
_LOPSIDED = 0.3  # of the images, in one class
_TOO_HIGH = {
    "nan_point": "returned NaN for {} samples. Those are no successes",
    "outside_threat": "returned points outside the ε-ball or the input range for {} samples. Those are no successes",
    "weaker_than_fgsm": "missed {} samples that one fgsm step breaks. Its options may not suit this ε",
}
_OF_TEXTS = {
    "no_candidates": "No word may change in {} of the texts that it gets right, which so count as robust.",
    "past_length_limit": "{} attacked texts are longer than it reads. Their words past that limit were not tried.",
    "untried_changes": "for {} texts that one change did not break, adaptive did not try every change. "
    "--effort thorough does.",
}
_CONVENTIONAL = ("pgd-own", "pgd")


def notes_on(
    records: Sequence[Record],
    grid: Sequence[Fraction],
    asked: Sequence[str],
    read_as: Mapping[str, Mapping[str, Any]],
    draws: int,
) -> list[str]:
    notes = []
    for name in sorted(read_as):
        seeds = [record for record in records if record.model == name]
        sentences = (
            *_cut_short(seeds),
            *_collapse(seeds),
            *lost_classes(seeds),
            *_imbalance(seeds, grid),
            *_overstatement(seeds, grid),
            *_nans(seeds),
            *_refused(seeds),
            *unfinished(seeds),
            *_texts(seeds),
            *_abstention(seeds),
            *_targets(seeds),
            *_reading(read_as[name], draws),
            *filter(None, [repair_note(seeds)]),
            *_other_settings(seeds, grid),
        )
        notes += [f"{name}: {sentence}" for sentence in sentences]
        if "transfer" in asked and "transfer" not in seeds[0].attacks and grid[-1] > 0 and not seeds[0].unfinished:
            notes.append(f"{name}: transfer was skipped, since it needs a surrogate. Name one with --surrogate.")
    if grid[-1] > PUBLISHED_STEPS * PUBLISHED_STEP and any("pgd-published" in record.attacks for record in records):
        notes.append("pgd-published moves at most 10/255 ≈ 0.039, so above that it is flat for every model.")
    return notes


def repair_note(seeds: Sequence[Record]) -> str:
    """What ``adaptive`` followed in place of the model's own outputs and gradients, if anything."""
    runs = [record.attacks["adaptive"].flags for record in seeds if "adaptive" in record.attacks]
    used = [words for remedy, words in REMEDIES.items() if any(flags.get(remedy) for flags in runs)]
    sentences = [f"adaptive used {', and '.join(used)}. The unchanged model judged."] if used else []
    if any(flags.get("no_gradient") for flags in runs):
        sentences.append(
            "No gradient was found for most samples, so only black-box attacks test them: the truth may be far lower."
        )
    return " ".join(sentences)


def _cut_short(seeds: Sequence[Record]) -> Iterator[str]:
    if names := dict.fromkeys(name for record in seeds for name in record.unfinished):
        yield (
            f"UNFINISHED. The limit of time or queries came before the end of {', '.join(names)}, so the worst case "
            "is only the lowest so far. Repeat the command to go on."
        )


def _collapse(seeds: Sequence[Record]) -> Iterator[str]:
    for record in seeds:
        if is_collapsed(record.predictions, record.labels):
            accuracy = (record.predictions == record.labels).mean()
            yield (
                f"collapsed with seed {record.seed}. Its clean accuracy of {accuracy:.1%} is no better than chance "
                "or one constant answer, so a flat curve is no robustness. Check its training, its normalisation "
                "and the order of its classes."
            )


def lost_classes(seeds: Sequence[Record]) -> Iterator[str]:
    """Those whose accuracy is surely under half of that of the other classes."""
    for record in (record for record in seeds if not is_collapsed(record.predictions, record.labels)):
        counts, right = np.bincount(record.labels), np.bincount(record.labels, ~record.wrong)
        others = (right.sum() - right) / np.maximum(1, counts.sum() - counts)
        lost = [k for k in np.flatnonzero(counts).tolist() if wilson(right[k], counts[k])[1] < others[k] / 2]
        if shown := ", ".join(f"{record.class_names[k]} ({right[k]:.0f} of {counts[k]} right)" for k in lost[:5]):
            yield f"with seed {record.seed} it has lost the class {shown}, which lowers all its figures."


def _imbalance(seeds: Sequence[Record], grid: Sequence[Fraction]) -> Iterator[str]:
    labels = seeds[0].labels
    present, counts = np.unique(labels, return_counts=True)
    commonest = counts.max() / len(labels)
    if len(present) > 1 and wilson(counts.max(), len(labels))[0] > max(_LOPSIDED, 1.1 / len(present)):
        unbroken = np.mean([~record.ledger.broken(grid) for record in seeds], axis=0)
        balanced = np.mean([unbroken[labels == label].mean(0) for label in present], axis=0)
        figures = ", ".join(f"{value:.1%} at {eps_label(eps)}" for eps, value in zip(grid, balanced, strict=True))
        yield (
            f"{commonest:.0%} of the test samples are of one class. Its balanced worst-case accuracy is {figures}; "
            "classes.csv has each class."
        )


def _overstatement(seeds: Sequence[Record], grid: Sequence[Fraction]) -> Iterator[str]:
    name = next((name for name in _CONVENTIONAL if all(name in record.attacks for record in seeds)), None)
    if name is None:
        return
    reported = np.mean([1 - record.attacks[name].broken.mean(0) for record in seeds], axis=0)
    worst = np.mean([1 - record.ledger.broken(grid).mean(0) for record in seeds], axis=0)
    at = int(np.argmax(reported - worst))
    flat = np.mean([record.attacks[name].flags.get("zero_gradient", 0) / len(record.labels) for record in seeds])
    cause = f"The gradient that {name} follows vanished for {flat:.1%} of the samples."
    if reported[at] - worst[at] >= FAR_BELOW:
        yield (
            f"the worst case lies far below {name}: {worst[at]:.1%} against {reported[at]:.1%} at "
            f"ε = {eps_label(grid[at])}, so {name} overstates its robustness. {cause if flat else ''}"
        ).strip()
    elif flat >= FAR_BELOW:
        yield cause[0].lower() + cause[1:] + " Its figures for them say nothing about robustness."


def _nans(seeds: Sequence[Record]) -> Iterator[str]:
    def most(flag: str) -> int:
        return max((found.flags.get(flag, 0) for record in seeds for found in record.attacks.values()), default=0)

    if clean := max(record.nan_outputs for record in seeds):
        yield f"its outputs are NaN for {clean} clean samples, which count as wrong."
    if most("nan_output"):
        yield f"attacks drove its outputs to NaN for up to {most('nan_output')} samples, which count as broken."
    if most("nan_gradient"):
        yield f"its gradient held NaN for up to {most('nan_gradient')} samples. NaN was taken as 0; see flags.csv."


def _refused(seeds: Sequence[Record]) -> Iterator[str]:
    for flag, what in _TOO_HIGH.items():
        for name in sorted(seeds[0].attacks):
            if count := max(record.attacks[name].flags.get(flag, 0) for record in seeds if name in record.attacks):
                yield f"{name} {what.format(count)}, so its row is too high."


def unfinished(seeds: Sequence[Record]) -> Iterator[str]:
    late = max(sum(found.flags.get("broken_late", 0) for found in record.attacks.values()) for record in seeds)
    if is_still_breaking(late, len(seeds[0].labels)):
        yield (
            f"adaptive was still breaking samples when its budget ran out ({late} in its last rounds), so the true "
            "accuracy is probably lower. A higher --effort gives it more."
        )
    if count := max(sum(found.flags.get("untried_rivals", 0) for found in one.attacks.values()) for one in seeds):
        yield (
            f"for {count} unbroken samples, adaptive never tried some classes that might be within reach, so the true "
            "accuracy may be lower. A higher --effort tries more."
        )


def _texts(seeds: Sequence[Record]) -> Iterator[str]:
    for flag, sentence in _OF_TEXTS.items():
        if count := max((found.flags.get(flag, 0) for record in seeds for found in record.attacks.values()), default=0):
            yield sentence.format(count)


def _abstention(seeds: Sequence[Record]) -> Iterator[str]:
    if seeds[0].wrong_accepted:
        yield (
            "it may abstain. A sample counts if it is right and accepted when clean, and no attack makes it wrong and "
            "accepted. One that an attack merely gets rejected still counts."
        )


def _targets(seeds: Sequence[Record]) -> Iterator[str]:
    rules = {name.partition(PREFIX)[2] for record in seeds for name in record.attacks if is_targeted(name)}
    names = {str(k): f"the class {name}" for k, name in enumerate(seeds[0].class_names)}
    names |= {NEXT: "the class after its own", RANDOM: "a random wrong class"}
    for rule in sorted(rules):
        yield (
            f"rows that end in @{PREFIX}{rule} are not robust accuracy. A sample counts there unless it is wrong when "
            f"clean, or was driven to {names.get(rule, f'the class {rule}')}. Their successes enter the worst case."
        )


def _reading(found: Mapping[str, Any], draws: int) -> Iterator[str]:
    if found["random"]:
        yield f"it is random, so its answer is the mean probability of {draws} fixed draws that no attack sees."


def _other_settings(seeds: Sequence[Record], grid: Sequence[Fraction]) -> Iterator[str]:
    def unexplained(record: Record) -> int:
        shown = [found.broken for found in record.attacks.values()] + [record.wrong[:, None]]
        explained = np.logical_or.accumulate(np.any(np.broadcast_arrays(*shown), axis=0), axis=1)
        return int((record.ledger.broken(grid) & ~explained).any(1).sum())

    if count := sum(map(unexplained, seeds)):
        yield (
            f"the worst case includes breaks ({count} in all) found by the audit, by the attacks on uncertainty, "
            "or by attacks with other settings or norms, or at a larger ε than their examples need."
        )
