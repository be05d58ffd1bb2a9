"""The figures for masks and for several labels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from PIL import Image

from rsbench.dense.goal import WRONG, WRONG_AND_ACCEPTED
from rsbench.report.elements import ElementRecord, ElementResults
from rsbench.report.figures import as_picture, canvas, png_and_pdf, rendered, worst_case_figure
from rsbench.report.layout import display_name
from rsbench.report.tables import eps_label

_TITLES = ("Image", "Truth", "Answer", "Review mask")


def palette() -> np.ndarray:
    """[256, 3] uint8. The last colour is black, for a pixel that is not scored or has no answer."""
    from matplotlib import colormaps

    colours = colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:, :3]
    return (255 * np.r_[np.resize(colours, (255, 3)), [[0, 0, 0]]]).astype(np.uint8)


def mask_picture(classes: np.ndarray) -> Image.Image:
    """Its values are the class numbers, with 255 for no answer. Up to 255 classes, it has a palette."""
    if classes.max() >= 255:
        return Image.fromarray(classes.astype(np.uint16))
    picture = Image.fromarray(classes.astype(np.uint8))
    picture.putpalette(palette().tobytes())
    return picture


def element_figures(result: ElementResults, records: Sequence[ElementRecord]) -> dict[str, bytes]:
    with worst_case_figure(result.accuracy, pd.DataFrame({"model": result.worst_case.index, "note": ""})) as figure:
        figure.axes[0].set_ylabel(f"right {result.elements} in the worst case (%)")
        files = png_and_pdf(figure, "worst_case")
    firsts = {record.model: record for record in reversed(records)}
    for place, record in enumerate(firsts[name] for name in sorted(firsts)):
        if "maps" in record.found["", min(eps for _, eps in record.found)][0].tensors:
            files[f"figures/example_{place}.png"] = _example(record)
    return files


def _example(record: ElementRecord) -> bytes:
    """The first sample, clean and at the middle and the largest ε, after the attack that did most harm there."""
    grid, column = sorted({eps for _, eps in record.found}), WRONG_AND_ACCEPTED if record.referral else WRONG
    shown = sorted({grid[0], grid[len(grid) // 2], grid[-1]})
    titles = _TITLES if record.referral else _TITLES[:-1]
    height, width = record.found["", grid[0]][0].tensors["maps"].shape[2:]
    with canvas(2 * len(titles) + 0.3, 0.5 + 2 * len(shown) * min(2, height / width)) as figure:
        for axes, eps in zip(figure.subplots(len(shown), len(titles), squeeze=False), shown, strict=True):
            runs = [own[0].tensors for (_, size), own in record.found.items() if size == eps]
            found = max(runs, key=lambda tensors: tensors["totals"][0, column])
            truth, answer, referred = found["maps"][0].numpy()
            pictures = (
                as_picture(found["images"][0]),
                *(palette()[np.where(one < 0, 255, one % 255)] for one in (truth, answer)),
                referred,
            )
            for axis, picture, title in zip(axes, pictures, titles, strict=False):
                axis.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
                axis.set(xticks=[], yticks=[], title=title if eps == shown[0] else "")
            axes[0].set_ylabel(f"ε = {eps_label(eps)}" if eps else "Clean")
        figure.suptitle(display_name(record.model))
        return rendered(figure)
