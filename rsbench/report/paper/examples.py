"""The report's adversarial examples, each with the model's two answers."""

import math
from collections.abc import Iterator

from rsbench.report.figures import as_picture, canvas, rendered
from rsbench.report.layout import Cell, Picture, Section, Table
from rsbench.report.paper.data import Example, ReportData
from rsbench.report.tables import eps_label
from rsbench.threats import NORMS

_TITLE = "Adversarial examples"
_MEANING = "An adversarial example is a test sample that an attack has changed, within ε, so that the model is wrong."


def examples(data: ReportData) -> Iterator[Section]:
    found, norm = [one for source in data.sources for one in source.examples], NORMS[data.sources[0].norm]
    if rows := [
        [*map(Cell, (data.called(one.model), *_answers(one), one.changes, one.attack, eps_label(one.eps)))]
        for one in found
        if one.changes
    ]:
        header = ["Model", "Clean answer", "Wrong answer", "Changes", "Attack", "ε"]
        caption = "Test samples that the model gets wrong after these changes."
        if norm.takes_text:
            caption += " A change may alter the meaning, so judge whether the clean answer is still the right one."
        yield Section(_TITLE, [_MEANING], tables=[Table("examples", caption, header, rows, labels=5)])
    elif images := [one for one in found if one.clean.ndim == 3]:
        pictures = []
        for place, one in enumerate(images):
            right, wrong = _answers(one)
            caption = f"{data.called(one.model)} rightly answers {right}. It answers {wrong} when the attacker may "
            caption += f"{norm.allows.format(eps_label(one.eps))}. The attack was {one.attack}."
            pictures.append(Picture(f"example_{place}", caption, _three_panels(one)))
        words = f"{_MEANING} The middle picture shows the change with its contrast raised, where grey means none."
        yield Section(_TITLE, [words], pictures=pictures)


def _answers(example: Example) -> list[str]:
    pairs = zip((example.label, example.answer), example.confidence, strict=True)
    return [
        (name or "wrongly") + (f" ({share:.0%} sure)" if name and math.isfinite(share) else "") for name, share in pairs
    ]


def _three_panels(example: Example) -> bytes:
    change = example.attacked - example.clean
    parts = example.clean, 0.5 + change / (2 * change.abs().max()).clamp_min(1e-12), example.attacked
    right, wrong = _answers(example)
    with canvas(3.9, 1.7) as figure:
        titles = f"Clean\n{right}", "Change\n", f"Adversarial\n{wrong}"
        for axis, part, title in zip(figure.subplots(1, 3), parts, titles, strict=True):
            axis.imshow(as_picture(part), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axis.set_title(title, fontsize=8)
            axis.set(xticks=[], yticks=[])
        return rendered(figure)
