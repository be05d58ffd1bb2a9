"""Flags made from the settings' sections. None has a default here: the sections hold those, and check the values."""

import re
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
    def _groups(self) -> dict[str, list[click.Parameter]]:
        from rsbench.config import sections

        groups, seen = {"Options": [*self._own, *_FOLDER]}, set()
        for section in (getattr(sections, one) if isinstance(one, str) else one for one in self._sections()):
            fields, title = section.model_fields, re.sub("(?<=.)([A-Z])", r" \1", section.__name__).capitalize()
            own = {name: fields[f"{self.name}_{name}"] for name in ("eps", "limit") if f"{self.name}_eps" in fields}
            for name, field in (own | fields).items():
                if field.description and name not in seen and name not in (f"{self.name}_{short}" for short in own):
                    groups.setdefault(title, []).append(_flag(f"--{name.replace('_', '-')}", field))
                    seen.add(name)
        return groups

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        return [flag for group in self._groups.values() for flag in group]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in self._groups.items():
            with formatter.section(title):
                formatter.write_dl([*filter(None, (flag.get_help_record(ctx) for flag in group))])


def _flag(name: str, field: Any) -> click.Option:
    if not field.title:
        return click.Option([f"{name}/--no-{name[2:]}"], default=None, help=field.description)
    if optional := re.fullmatch(r"\[\w+\|(\w+)\]", field.title):  # by itself, the flag means its last choice
        return click.Option([name], metavar=field.title, help=field.description, is_flag=False, flag_value=optional[1])
    repeats = field.title.endswith("...")
    text = field.description + " Repeatable." * repeats
    return click.Option([name], metavar=field.title.removesuffix("..."), help=text, multiple=repeats)
