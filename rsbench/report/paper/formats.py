"""The report's files."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jinja2
import pandas as pd

from rsbench.report.latex import latex, latex_table
from rsbench.report.layout import Section
from rsbench.report.paper import accuracy, background, elements, overview
from rsbench.report.paper.data import ReportData
from rsbench.report.paper.examples import examples
from rsbench.report.paper.findings import findings
from rsbench.report.paper.pairs import COLUMNS, paired_tests
from rsbench.report.tables import NORM_NAMES, as_text, csv_bytes

_NOT_FOR_PAPERS = ("provenance", "examples")  # the latter hold any character that the data has


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#$~!])", r"\\\1", " ".join(text.split()))


def _pairs(data: ReportData) -> pd.DataFrame:
    samples, clean = data.table("samples"), data.table("clean")
    if samples.empty or data.stage(elements.STAGE):
        return pd.DataFrame(columns=COLUMNS)
    listed = pd.DataFrame([one for source in data.sources for one in source.stages.get("attack", {}).get("models", ())])
    checkpoints = listed.groupby(listed["name"].map(data.called))["key"].nunique()
    collapsed = set(clean.loc[clean["note"] != "", "model"])  # or unfinished
    grid = sorted(data.table("accuracy")["eps"].unique())
    retrained = set(checkpoints.index[checkpoints > 1])
    needed = {data.called(data.baseline)} if data.baseline else set()
    return paired_tests(samples, grid, lambda pair: needed <= pair and not pair & collapsed, retrained)


def _rendered(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"md": markdown, "tex": latex, "base64": lambda content: base64.b64encode(content).decode()}
    return environment.get_template(template).render(**values).encode()


def _sections(data: ReportData, pairs: pd.DataFrame) -> Iterator[Section]:
    if data.stage(elements.STAGE):
        yield from (
            *elements.sections(data),
            *background.focal_sets(data),
            *background.cost(data),
            *background.provenance(data),
        )
        return
    yield from findings(data)
    yield from overview.summary_section(data)
    yield from accuracy.verdicts(data)
    yield from accuracy.curves(data)
    yield from accuracy.comparison(data, pairs)
    yield from accuracy.certified(data)
    yield from background.focal_sets(data)
    yield from background.uncertainty(data)
    yield from examples(data)
    yield from background.cost(data)
    yield from background.provenance(data)


def _under(norm: str, section: Section) -> Section:
    """With titles and file names that tell it from the same section of another norm."""
    return replace(
        section,
        title=f"{section.title}, {NORM_NAMES[norm]}",
        tables=[replace(table, name=f"{table.name}_{norm}") for table in section.tables],
        pictures=[picture._replace(name=f"{picture.name}_{norm}") for picture in section.pictures],
    )


def report_files(parts: Sequence[ReportData]) -> dict[str, bytes]:
    """``parts`` has one for each norm."""
    sections, tests = [*overview.norms(parts)], []
    for data in parts:
        found, norm, models = _pairs(data), data.sources[0].norm, {shown: name for name, shown in data.names.items()}
        sections += [_under(norm, section) if len(parts) > 1 else section for section in _sections(data, found)]
        tests.append(found.assign(**{side: found[side].map(models) for side in ("model", "other")}, norm=norm))
    title = f"Robustness on {list(parts[0].sources[0].stages.values())[-1]['data']['name']}"
    pairs = pd.concat([table for table in tests if len(table)] or tests)
    tables = [table for part in sections for table in part.tables if not table.name.startswith(_NOT_FOR_PAPERS)]
    pictures = [picture for part in sections for picture in part.pictures]
    files = {
        "report.html": _rendered("report.html", title=title, sections=sections),
        "report/report.md": _rendered("report.md", title=title, sections=sections),
        "report/report.tex": _rendered("report.tex", title=title, tables=tables, pictures=pictures),
        "report/pairs.csv": csv_bytes(pairs.assign(other=pairs["other"].map(as_text))),
    }
    files |= {f"report/{table.name}.tex": latex_table(table).encode() for table in tables}
    files |= {f"report/{picture.name}.png": picture.png for picture in pictures}
    return files | {f"report/{picture.name}.pdf": picture.pdf for picture in pictures if picture.pdf}
