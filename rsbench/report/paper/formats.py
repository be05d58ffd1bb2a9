"""The report's files."""

import base64
import re
from collections.abc import Sequence
from typing import Any

import jinja2
import pandas as pd

from rsbench.report.paper import accuracy, background
from rsbench.report.paper.data import ReportData
from rsbench.report.paper.layout import Cell, Section, Table
from rsbench.report.paper.pairs import COLUMNS, paired_tests
from rsbench.report.tables import COLLAPSED, as_text, csv_bytes

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "-": "-{}", "\n": " "}
    | {"ε": r"$\varepsilon$", "∞": r"$_\infty$", "±": r"$\pm$"}
)
_NOT_FOR_PAPERS = "provenance"


def latex(text: str) -> str:
    return text.translate(_LATEX)


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#$~!])", r"\\\1", " ".join(text.split()))


def _latex_cell(cell: Cell, has_mark: bool) -> str:
    text = rf"\textbf{{{latex(cell.text)}}}" if cell.bold else latex(cell.text)
    return text + (f" & $^{{{cell.mark}}}$" if has_mark else "")


def _latex_table(table: Table) -> str:
    marked = table.has_marks
    columns = "l" * table.labels + ("r@{}l" if marked else "r") * (len(table.header) - table.labels)
    header, *rows = (
        " & ".join(_latex_cell(cell, marked and k >= table.labels) for k, cell in enumerate(row)) + r" \\"
        for row in ([*map(Cell, table.header)], *table.rows)
    )
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _pairs(data: ReportData) -> pd.DataFrame:
    samples, clean = data.table("samples"), data.table("clean")
    if samples.empty:
        return pd.DataFrame(columns=COLUMNS)
    listed = pd.DataFrame([one for source in data.sources for one in source.stages.get("attack", {}).get("models", ())])
    checkpoints = listed.groupby("name")["key"].nunique()
    collapsed = set(clean.loc[clean["note"] == COLLAPSED, "model"])
    grid = sorted(data.table("accuracy")["eps"].unique())
    return paired_tests(samples, grid, collapsed, set(checkpoints.index[checkpoints > 1]))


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


def report_files(data: ReportData) -> dict[str, bytes]:
    pairs = _pairs(data)
    sections: Sequence[Section] = [
        *accuracy.verdicts(data),
        *accuracy.curves(data),
        *accuracy.comparison(data, pairs),
        *background.focal_sets(data),
        *background.uncertainty(data),
        *accuracy.examples(data),
        *background.cost(data),
        *background.provenance(data),
    ]
    title = f"Robustness on {list(data.sources[0].stages.values())[-1]['data']['name']}"
    tables = [table for part in sections for table in part.tables if not table.name.startswith(_NOT_FOR_PAPERS)]
    pictures = [picture for part in sections for picture in part.pictures]
    files = {
        "report.html": _rendered("report.html", title=title, sections=sections),
        "report/report.md": _rendered("report.md", title=title, sections=sections),
        "report/report.tex": _rendered("report.tex", title=title, tables=tables, pictures=pictures),
        "report/pairs.csv": csv_bytes(pairs.assign(other=pairs["other"].map(as_text))),
    }
    files |= {f"report/{table.name}.tex": _latex_table(table).encode() for table in tables}
    files |= {f"report/{picture.name}.png": picture.png for picture in pictures}
    return files | {f"report/{picture.name}.pdf": picture.pdf for picture in pictures if picture.pdf}
