"""``rsbench export``."""

import io
import re
from pathlib import Path

import numpy as np

from rsbench.core.errors import unknown
from rsbench.runners.examples import attacked, saved_with_labels
from rsbench.storage.files import write_atomically


def export(out: str | Path, to: str | Path | None = None, model: str | None = None) -> list[Path]:
    """Write each model's adversarial examples as an ``.npz`` file into ``to``, by default ``out``/adversarial."""
    models, files = attacked(Path(out))[2], list[Path]()
    if model and model not in (names := dict.fromkeys(name for name, _ in models)):
        raise unknown(f"model in {out}", model, names)
    for name, seed in (slot for slot in models if model in (None, slot[0])):
        found, arrays = saved_with_labels(Path(out), (name, seed))
        arrays |= {"x_test": found.at(None).numpy(), "x_clean": found.clean.numpy()}
        arrays |= {"eps": np.where(np.isinf(found.eps), np.nan, found.eps), "attack": found.attacks.astype(str)}
        np.savez(content := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        stem = re.sub(r"[^\w.+-]", "_", f"{name}-seed{seed}")
        stem += f"-{len(files)}" if any(file.stem == stem for file in files) else ""
        files.append(Path(to or Path(out) / "adversarial") / f"{stem}.npz")
        write_atomically({files[-1]: content.getvalue()})
    return files
