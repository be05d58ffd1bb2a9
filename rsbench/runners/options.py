"""The competitors' options, from the settings' tables."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rsbench.config.settings import explain
from rsbench.core.errors import unknown
from rsbench.models.competitor import Options


class CompetitorOptions:
    """Making one checks every table. ``rsnn+trades`` has the options of ``rsnn``, unless its own table gives others."""

    def __init__(self, tables: Mapping[str, Mapping[str, Any]], registry: Mapping[str, Any]) -> None:
        self._tables, self._registry = tables, registry
        for name in tables:
            if name not in registry:
                raise unknown("competitor in [options]", name, registry)
            self.of(name)

    def given(self, name: str) -> dict[str, Any]:
        tables = (self._tables.get(one, {}) for one in (name.partition("+")[0], name))
        return {key.replace("-", "_"): value for table in tables for key, value in table.items()}

    def of(self, name: str, replaced: Mapping[str, Any] = {}) -> Options:
        """With the defaults filled in."""
        options_type = self._registry[name].options_type
        try:
            return options_type(**self.given(name) | dict(replaced))
        except ValidationError as error:
            raise explain(error, options_type.model_fields, f"options.{name}.") from None
