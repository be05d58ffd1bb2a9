"""Plain text and tables as LaTeX."""

from rsbench.report.layout import Cell, Table

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "-": "-{}", "\n": " "}
    | {"ε": r"$\varepsilon$", "∞": r"$_\infty$", "±": r"$\pm$", "→": r"$\rightarrow$"}
)


def latex(text: str) -> str:
    return text.translate(_LATEX)


def _latex_cell(cell: Cell, has_mark: bool) -> str:
    text = rf"\textbf{{{latex(cell.text)}}}" if cell.bold else latex(cell.text)
    return text + (f" & $^{{{cell.mark}}}$" if has_mark else "")


def latex_table(table: Table) -> str:
    marked = table.has_marks
    columns = "l" * table.labels + ("r@{}l" if marked else "r") * (len(table.header) - table.labels)
    header, *rows = (
        " & ".join(_latex_cell(cell, marked and k >= table.labels) for k, cell in enumerate(row)) + r" \\"
        for row in ([*map(Cell, table.header)], *table.rows)
    )
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])
