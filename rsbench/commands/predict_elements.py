"""``rsbench predict`` for masks and for several labels."""

import io
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from rsbench.data.dataset import Split, as_pixels
from rsbench.dense.goal import Referral, deployed_answers
from rsbench.report.element_figures import mask_picture
from rsbench.report.elements import NO_THRESHOLD
from rsbench.runners.elements import ElementRunner
from rsbench.storage.files import write_atomically

log = logging.getLogger(__name__)


def predict_elements(runner: ElementRunner, samples: Split, files: Sequence[str], out: Path) -> pd.DataFrame:
    """For masks, a row for each image, with the files that were written. For labels, a row for each label."""
    model, rows = runner.model, []
    referral = runner.referral or Referral(runner.score, np.inf)
    if not runner.referral:
        log.warning("%s: %s", model.name, NO_THRESHOLD)
    folder = out / "predictions" / re.sub(r"[^\w.+-]", "_", f"{model.name}-seed{model.seed}")
    stems = [re.sub(r"[^\w.+-]", "_", Path(file).stem if Path(file).is_file() else Path(file).name) for file in files]
    for row, file in enumerate(files):
        x = as_pixels(samples[row : row + 1].images(), runner.workspace.device)
        found = deployed_answers(runner.deployed, x, referral)
        classes, scores, referred = (part.cpu().numpy().reshape(runner.dataset.target_shape) for part in found)
        about = {"file": file, "model": model.name, "seed": model.seed}
        if names := runner.dataset.label_names:
            columns = {"label": names, "answer": classes, referral.score: scores, "referred": referred}
            rows.append(pd.DataFrame(about | columns))
            continue
        stem = folder / (stems[row] if stems.count(stems[row]) == 1 else f"{stems[row]}-{row}")
        paths = {name: Path(f"{stem}-{name}.png") for name in ("mask", "uncertainty", "review")}
        # Mid-grey is the threshold, so that the maps of several images can be compared.
        white = (
            2 * referral.threshold
            if 0 < referral.threshold < np.inf
            else max(scores[np.isfinite(scores)].max(initial=0), 1e-30)
        )
        grey = Image.fromarray((255 * (scores / white).clip(0, 1)).astype(np.uint8))
        pictures = mask_picture(classes), grey, Image.fromarray(referred)
        write_atomically({path: _png(picture) for path, picture in zip(paths.values(), pictures, strict=True)})
        rows.append(
            pd.DataFrame([about | {"referred": referred.mean()} | {name: str(one) for name, one in paths.items()}])
        )
    return pd.concat(rows, ignore_index=True)


def _png(picture: Image.Image) -> bytes:
    picture.save(stream := io.BytesIO(), "png")
    return stream.getvalue()
