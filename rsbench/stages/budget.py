"""``rsbench budget``."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rsbench.budgeting.choice import Budget, embedding_of
from rsbench.execution.units import Unit
from rsbench.pipeline.command import Needs
from rsbench.pipeline.prerequisites import budget_unit
from rsbench.pipeline.stage import Stage
from rsbench.report.figures import embedding_picture
from rsbench.storage.focal_file import focal_sets_bytes
from rsbench.storage.folder import RunFolder

_FILE = "focal_sets.json"
_LISTED_SETS = 30


class BudgetStage(Stage):
    def needs(self) -> Needs:
        return Needs(competitors=() if self.command.name == self.name else None, focal_sets=True)

    def check(self) -> None:
        _ = self.context.budgeter

    def units(self) -> Iterator[Unit]:
        yield budget_unit(self.context)

    def tabulate(self, values: Sequence[Budget]) -> Budget:
        return values[0]

    def files(self, result: Budget) -> dict[str, bytes]:
        names, settings = self.dataset.class_names, self.settings
        return {_FILE: focal_sets_bytes(result, names, settings.method, settings.extractor)}

    def figures(self, result: Budget) -> dict[str, bytes]:
        embedding = embedding_of(self.settings.method)
        return {"figures/focal_sets.png": embedding_picture(result, self.dataset.class_names, embedding)}

    def record(self, result: Budget) -> dict[str, Any]:
        return {"budget": self.context.budgeter.key}

    @staticmethod
    def describe(result: Budget, folder: RunFolder) -> str:
        lines = [f"{len(result.sets)} compound sets, best first\n\noverlap  confusion  classes"]
        for one in json.loads((folder.path / _FILE).read_bytes())["sets"][:_LISTED_SETS]:
            classes = ", ".join(one["names"]) + (" (added by hand)" if one["added_by_hand"] else "")
            lines.append(f"{one['overlap']:7.3f}  {one['confusion']:9.2e}  {classes}")
        return "\n".join([*lines, f"\nAll are in {folder.path / _FILE}, and a picture in figures/ beside it."])
