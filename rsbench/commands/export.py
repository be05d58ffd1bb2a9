"""``rsbench export``."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from rsbench.core.errors import unknown
from rsbench.core.texts import decoded
from rsbench.data.layout import Layout
from rsbench.report.tables import as_text, read_table
from rsbench.runners.examples import attacked, saved_with_labels
from rsbench.storage.files import write_atomically


def export(out: str | Path, to: str | Path | None = None, model: str | None = None) -> list[Path]:
    """Write each model's adversarial examples into ``to``, by default ``out``/adversarial.

    They are an ``.npz`` file; or for texts and for a table with words, a ``.csv`` file.
    """
    (_, stage, models), files = attacked(Path(out)), list[Path]()
    layout = Layout.from_record(stage["data"])
    if model and model not in (names := dict.fromkeys(name for name, _ in models)):
        raise unknown(f"model in {out}", model, names)
    for name, seed in (slot for slot in models if model in (None, slot[0])):
        found, arrays = saved_with_labels(Path(out), (name, seed))
        arrays |= {"x_test": found.at(None).numpy(), "x_clean": found.clean.numpy()}
        arrays |= {"eps": np.where(np.isinf(found.eps), np.nan, found.eps), "attack": found.attacks.astype(str)}
        if stage["data"].get("kind") == "text":
            texts = pd.DataFrame({"text": decoded(found.at(None)), "clean": decoded(found.clean)})
            suffix, content = "csv", _as_csv(Path(out), texts, arrays)
        elif layout and layout.with_words:
            suffix, content = "csv", _as_csv(Path(out), layout.frame(arrays["x_test"]), arrays)
        else:
            np.savez(stream := io.BytesIO(), **arrays)  # type: ignore[arg-type]
            suffix, content = "npz", stream.getvalue()
        stem = re.sub(r"[^\w.+-]", "_", f"{name}-seed{seed}")
        stem += f"-{len(files)}" if any(file.stem == stem for file in files) else ""
        files.append(Path(to or Path(out) / "adversarial") / f"{stem}.{suffix}")
        write_atomically({files[-1]: content})
    return files


def _class_names(out: Path) -> dict[int, str]:
    """Safe for a spreadsheet. A class such as −1 needs no apostrophe."""
    names = read_table(out / "classes.csv").groupby("label")["class"].first()
    return {label: name if re.fullmatch(r"[-+]\d+", name) else as_text(name) for label, name in names.items()}


def _as_csv(out: Path, rows: pd.DataFrame, arrays: dict[str, np.ndarray]) -> bytes:
    """``y_test`` has the classes as the data names them, as the other columns have its values."""
    about = pd.DataFrame({name: arrays[name] for name in ("index", "y_test", "eps", "attack")})
    table = pd.concat([about, rows.astype(object)], axis=1)
    table = table.map(lambda cell: as_text(cell) if isinstance(cell, str) else cell)
    table.isetitem(1, about["y_test"].map(_class_names(out)))
    return table.rename(columns=lambda name: as_text(str(name))).to_csv(index=False, lineterminator="\n").encode()
