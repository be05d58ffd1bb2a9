"""``rsbench report``: reading run folders back, and merging those that measured the same thing."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from rsbench.config.sections import Execution
from rsbench.core.digest import digest
from rsbench.core.errors import InputError, summary, unknown
from rsbench.report.layout import display_name
from rsbench.report.paper import elements
from rsbench.report.paper.changes import changes_of
from rsbench.report.paper.data import Example, ReportData, Source
from rsbench.report.paper.formats import report_files
from rsbench.report.tables import read_table
from rsbench.storage import keys, migrations
from rsbench.storage.files import json_bytes, write_atomically
from rsbench.storage.folder import FOLDER_FORMAT, RunFolder
from rsbench.storage.store import Store

REPORTED = ("attack", "audit", "uncertainty", "certify", elements.STAGE)
_TABLES = (
    *("accuracy", "samples", "clean", "cost", "verdicts", "audit/cost"),
    *("ood", "calibration", "evidence", "uncertainty/cost", "rejection", "targeted", "corruptions", "certified"),
    *("long_tail", "uncertainty/long_tail", "referral", "classes"),
)
_SAME_MODEL_DESPITE = {"model", "seeds", "data", "device", "batch_size", "save_adversarial", *Execution.model_fields}
_EXAMPLES = 2  # of each model
_OPTIONS = "report/options.json"


def write_report(
    *folders: str | Path,
    out: str | Path | None = None,
    images: bool = True,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
) -> Path:
    """Write ``report.html`` and ``report/`` into ``out``, by default the only folder. Gives the former's path.

    Only ``baseline`` is tested against each other model, if it is given. ``names`` are what models are to be called.
    """
    paths = [*dict.fromkeys(Path(folder).resolve() for folder in folders or [out or "runs/digits"])]
    if len(paths) > 1 and not out:
        raise InputError("A report of several run folders needs a place of its own. Give --out.")
    paths = [cell for path in paths for cell in RunFolder(path).runs_by_norm()]
    short = len({path.name for path in paths}) == len(paths)
    sources = [read_source(path, path.name if short else str(path), images) for path in paths]
    check_comparable(sources)
    by_norm = [[one for one in sources if one.norm == norm] for norm in dict.fromkeys(one.norm for one in sources)]
    for group in by_norm:
        _tell_apart(group)
    shown = _display_names(sources, names or {}, baseline)
    parts = [ReportData(group, shown, baseline) for group in by_norm]
    place = Path(out or (folders[0] if folders else "runs/digits"))
    options = {"format": FOLDER_FORMAT, "images": images, "baseline": baseline, "names": dict(names or {})}
    files = {place / name: content for name, content in ({_OPTIONS: json_bytes(options)} | report_files(parts)).items()}
    write_atomically(files)
    for stale in {*place.glob("report/example_*.png"), *place.glob("report/masks_*.png")} - files.keys():
        stale.unlink()
    return place / "report.html"


def renew_report(path: Path) -> None:
    """Write the folder's report with the options of its last one, as far as those name models that it still has."""
    folder = RunFolder(path)
    options = folder.read(_OPTIONS) or migrations.report_options(path)
    stages = (stage for name, stage in folder.stages.items() if name in REPORTED)
    models = {model["name"] for stage in stages for model in stage["models"]}
    names = {model: name for model, name in options["names"].items() if model in models}
    baseline = options["baseline"] if options["baseline"] in models else None
    write_report(path, images=options["images"], baseline=baseline, names=names)


def read_source(folder: Path, name: str, images: bool) -> Source:
    opened = RunFolder.finished(folder)
    stages = {stage: record for stage, record in opened.stages.items() if stage in (*REPORTED, "budget")}
    if not stages.keys() & set(REPORTED):
        raise InputError(f"{folder} has nothing to report yet. Run 'rsbench attack', 'audit' or 'uncertainty' in it.")
    if changed := [
        file for stage in stages for file in opened.changed(stage) if file.endswith((".csv", ".json", ".png"))
    ]:
        raise InputError(
            f"Cannot read the results in {folder}: {', '.join(changed)} is gone, cut off or changed. Repeat the "
            "command that wrote it, which takes its results from the store."
        )
    files = [file for stage in stages.values() for file in stage["files"]]
    try:
        tables = {table: read_table(folder / f"{table}.csv") for table in _TABLES if f"{table}.csv" in files}
        figures = {Path(file).name: (folder / file).read_bytes() for file in files if file.startswith("figures/")}
        sets = json.loads((folder / "focal_sets.json").read_bytes()) if "budget" in stages else None
        source = Source(name, stages, tables, figures, sets, shows_examples=images)
        if (
            images
            and "attack" in stages
            and ((data := stages["attack"]["data"]).get("kind") != "array" or "layout" in data)
        ):
            source.examples += _examples(opened.store, stages["attack"], read_table(folder / "classes.csv"))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"Cannot read the results in {folder} ({summary(error)}). Repeat the run's last command."
        ) from error
    return source


def _examples(store: Store, stage: dict[str, Any], classes: pd.DataFrame) -> Iterator[Example]:
    """From the first shard, of the attack that was kept with the smallest ε for each image."""
    for model in pd.DataFrame(stage["models"]).drop_duplicates("name").itertuples():
        names = classes[classes["model"] == model.name].groupby("label")["class"].first()
        namespace = keys.of_subject(keys.WITNESSES, model.subjects[0], stage["settings"]["norm"], model.seed)
        found: dict[int, list[Example]] = {}
        before = store.get(f"{keys.RESULTS}/{model.subjects[0]}", keys.CLEAN)
        sure = before.tensors.get("confidence") if before else None
        for entry in store.entries(namespace):
            columns = (entry.tensors.get(name, ()) for name in ("rows", "levels", "labels", "clean", "points"))
            answers = entry.tensors.get("answers", torch.full((len(entry.tensors["rows"]), 2), torch.nan)).tolist()
            for row, level, label, clean, point, (answer, share) in zip(*columns, answers, strict=False):
                if (eps := entry.card["eps"][level]) in stage["eps"]:
                    about = model.name, entry.card["attack"], float(Fraction(eps)), names[int(label)], clean, point
                    wrong = names.get(int(answer), f"class {answer:.0f}") if share >= 0 and answer != label else ""
                    confidence = math.nan if sure is None else float(sure[row]), share
                    found.setdefault(int(row), []).append(Example(*about, answer=wrong, confidence=confidence))
        for row in sorted(found)[:_EXAMPLES]:
            example = min(found[row], key=lambda one: (not one.answer, one.eps, one.attack))
            yield example._replace(changes=changes_of(example.clean, example.attacked, stage["data"]))


def check_comparable(sources: Sequence[Source]) -> None:
    seen: dict[str, tuple[str, Any]] = {}
    for source in sources:
        for name, stage in source.stages.items():
            facts: dict[str, Any] = {
                "shape and classes of the data": (stage["data"]["shape"], stage["data"]["classes"])
            }
            if name in REPORTED:
                facts |= {"--bounds, --fixed and constraints": digest(stage["data"].get("domain"))}
                facts |= {f"{stage['settings']['norm']} ε grid of the {name} stage": stage["eps"]}
                facts |= {f"norm of the stages beside one in {source.norm}": stage["settings"]["norm"]}
                facts |= {f"OoD set {ood}": value for ood, value in stage.get("ood", {}).items()}
                facts[f"test data of the {name} stage (or --limit, or --shard-size)"] = stage["test"]
            for what, value in facts.items():
                other, expected = seen.setdefault(what, (source.name, value))
                if value != expected and other != source.name:
                    raise InputError(
                        f"{other} and {source.name} cannot share a report: they differ in the {what}: {expected} "
                        f"against {value}. Report each by itself, or run them with the same settings."
                    )


def _tell_apart(sources: Sequence[Source]) -> None:
    """A name in several folders is one model, with more seeds, only if it was made and attacked in the same way."""
    rows = [
        (place, stage_name, one["name"], one["seed"], one["key"], json.dumps(_recipe(stage, one), sort_keys=True))
        for place, source in enumerate(sources)
        for stage_name, stage in source.stages.items()
        for one in stage.get("models", ())
    ]
    listed = pd.DataFrame(rows, columns=["place", "stage", "name", "seed", "key", "recipe"])
    for name, own in listed.groupby("name"):
        if own["place"].nunique() == 1:
            continue
        is_one = own.groupby("seed")["key"].nunique().max() == own.groupby("stage")["recipe"].nunique().max() == 1
        for place in own["place"].unique() if not is_one else ():
            _rename(sources[place], name, f"{name} ({sources[place].name})")
    for table in _TABLES:
        taken: set[tuple[str, int]] = set()
        for source in (source for source in sources if table in source.tables):
            who = [*zip(source.tables[table]["model"], source.tables[table]["seed"], strict=True)]
            source.tables[table] = source.tables[table].loc[[one not in taken for one in who]]
            taken.update(who)


def _display_names(sources: Sequence[Source], given: Mapping[str, str], baseline: str | None) -> dict[str, str]:
    stages = (stage for source in sources for stage in source.stages.values())
    known = {one["name"]: "checkpoint" in one for stage in stages for one in stage.get("models", ())}
    if (name := next((one for one in (*given, baseline) if one not in (None, *known)), None)) is not None:
        raise unknown("model of these runs", name, known)
    shown = {name: display_name(name) if is_ours else name for name, is_ours in known.items()} | dict(given)
    if len({*filter(None, shown.values())}) < len(shown):
        raise InputError("Each model needs a name of its own. Write it as --name MODEL=NAME.")
    return shown


def _recipe(stage: dict[str, Any], model: dict[str, Any]) -> list[Any]:
    settings = {name: value for name, value in stage["settings"].items() if value and name not in _SAME_MODEL_DESPITE}
    return [settings, stage["data"].get("train"), None if "checkpoint" in model else model["key"]]


def _rename(source: Source, old: str, new: str) -> None:
    for table in source.tables.values():
        table["model"] = table["model"].replace(old, new)
    for one in (one for stage in source.stages.values() for one in stage.get("models", ()) if one["name"] == old):
        one["name"] = new
    source.examples = [one._replace(model=new) if one.model == old else one for one in source.examples]
