"""``FILE.py:factory`` and ``package.module:factory``."""

from collections.abc import Callable
from typing import Any

from rsbench.core.digest import digest
from rsbench.core.user_code import importing_from, load_function, loaded_sources, users_code
from rsbench.models.external.adapters import as_module
from rsbench.models.external.loaders.base import Built, Loader


class Factory(Loader):
    form, summary = "FILE.py:factory", "Your own trained module, function or estimator; also package.module:factory"

    def matches(self, spec: str) -> bool:
        return ":" in spec or spec.endswith(".py")

    def row_name(self, spec: str) -> str:
        return spec.rpartition(":")[2]

    def anchored(self, spec: str, absolute: Callable[[str], str]) -> str:
        file, _, name = spec.rpartition(":")
        return f"{absolute(file)}:{name}" if file.endswith(".py") else spec

    def load(self, spec: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
        name, (factory, home) = self.row_name(spec), load_function(spec, "model", self.form)
        given = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        with importing_from(None), users_code(f"Calling {name}({given})"):
            model = factory(**arguments)
        return Built(
            as_module(model, f"What {name}() returned"), digest([name, loaded_sources(home), *filter(None, [given])])
        )
