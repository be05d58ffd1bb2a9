"""``rsbench report OLD NEW --fail-if-worse``: is a model of the new run surely less robust than it was?"""

from pathlib import Path

import pandas as pd

from rsbench.core.errors import InputError
from rsbench.report.paper.data import Source
from rsbench.report.paper.merge import check_comparable, read_source
from rsbench.report.paper.pairs import paired_tests
from rsbench.report.tables import NORM_NAMES, eps_label
from rsbench.storage.folder import RunFolder


def compare_releases(old: str | Path, new: str | Path) -> list[tuple[str, bool]]:
    """(a sentence, whether it fails the gate) for each model of ``new`` and each norm."""
    if Path(old).resolve() == Path(new).resolve():
        raise InputError("--fail-if-worse compares two run folders, and got the same one twice.")
    before, after = _by_norm(Path(old)), _by_norm(Path(new))
    if before.keys() != after.keys():
        raise InputError(f"{old} was attacked in {', '.join(before)}, and {new} in {', '.join(after)}. Use the same.")
    return [finding for norm in after for finding in _findings(before[norm], after[norm])]


def _by_norm(folder: Path) -> dict[str, Source]:
    sources = [read_source(path, str(folder), images=False) for path in RunFolder(folder.resolve()).runs_by_norm()]
    for source in sources:
        stage = source.stages.get("attack")
        if not stage or stage.get("unfinished") or any(" is left out. " in note for note in stage["notes"]):
            raise InputError(f"Not every model of {folder} was attacked to the end. Run 'rsbench attack' in it.")
    return {source.norm: source for source in sources}


def _findings(old: Source, new: Source) -> list[tuple[str, bool]]:
    """The attacks must be the same, since either side would look better for facing fewer."""
    check_comparable([old, new])
    (before, after), retrained = (
        (one.tables["samples"].groupby("model")["attack"].agg(set) for one in (old, new)),
        set(),
    )
    earlier = {name: before.index[0] if len(before) == 1 else name for name in after.index}
    earlier = {name: other for name, other in earlier.items() if other in before}
    if not earlier:
        raise InputError(f"No model of {new.name} has a namesake among those of {old.name}: {', '.join(before.index)}.")
    for name, other in earlier.items():
        if unshared := sorted(after[name] ^ before[other]):
            raise InputError(
                f"Only one of the two runs attacked {name} with {', '.join(unshared)}. Use the same attacks."
            )
    samples = []
    for side, source in (("old", old), ("new", new)):
        samples.append(source.tables["samples"].assign(model=f"{side} " + source.tables["samples"]["model"]))
        keys = pd.DataFrame(source.stages["attack"]["models"]).groupby("name")["key"].nunique()
        retrained |= {f"{side} {name}" for name in keys.index[keys > 1]}
    pairs = [{f"new {name}", f"old {other}"} for name, other in earlier.items()]
    tests = paired_tests(pd.concat(samples), sorted(set(new.tables["accuracy"]["eps"])), pairs.__contains__, retrained)
    findings = []
    for name in after.index:
        falls = tests[tests["better"] & (tests["other"] == f"new {name}")]
        if len(falls):
            fall = falls.loc[falls["difference"].idxmax()]
            where = f"{NORM_NAMES[new.norm]} ε = {eps_label(fall['eps'])}"
            size = f"{100 * fall['difference']:.1f} points at {where} (p = {fall['p_adjusted']:.2g})"
            findings.append((f"The new {name} is worse than {earlier[name]} of {old.name}, by {size}.", True))
        elif name in earlier:
            findings.append((f"{name} is not shown to be worse in {NORM_NAMES[new.norm]}.", False))
        else:
            findings.append((f"{name} is not tested, since {old.name} has no model of that name.", False))
    return findings
