"""Flags made from the settings' sections. None has a default here: the sections hold those, and check the values."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import click

_FOLDER = (
    click.Option(["--out"], metavar="DIR", help="The run folder. It remembers these settings. Default: runs/DATA."),
    click.Option(["--config"], metavar="FILE", help="A TOML file of settings, named as the flags. Flags override it."),
    click.Option(["--forget"], is_flag=True, help="Ignore the settings that the run folder remembers."),
)


class CommandWithSettings(click.Command):
    """Its flags are made when they are first needed, so that ``rsbench --help`` imports nothing heavy."""

    def __init__(self, *arguments: Any, sections: Callable[[], Iterable[Any]], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._own, self._sections = vars(self).pop("params"), sections

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        from rsbench.config import sections

        flags: dict[str, click.Option] = {}
        for section in self._sections():
            fields = (getattr(sections, section) if isinstance(section, str) else section).model_fields
            own = {name: fields[f"{self.name}_{name}"] for name in ("eps", "limit") if f"{self.name}_eps" in fields}
            for name, field in (own | fields).items():
                if field.description:
                    hidden = name.removeprefix(f"{self.name}_") in own.keys() - {name}  # the same as the short form
                    flags.setdefault(name, _flag(f"--{name.replace('_', '-')}", field, hidden))
        return [*self._own, *_FOLDER, *flags.values()]


def _flag(name: str, field: Any, hidden: bool) -> click.Option:
    if field.annotation is bool:
        return click.Option([f"{name}/--no-{name[2:]}"], default=None, help=field.description)
    repeats = field.title.endswith("...")
    text = field.description + " Repeatable." * repeats
    return click.Option([name], metavar=field.title.removesuffix("..."), help=text, multiple=repeats, hidden=hidden)
