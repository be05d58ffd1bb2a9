"""Flags made from the settings' sections. None has a default here: the sections hold those, and check the values."""

import re
from functools import cached_property
from typing import Any

import click

from rsbench.pipeline.registry import settings_of

_MOST_USED = ("data", "model", "weights", "eps", "norm", "attack", "ood", "limit", "out", "config", "dry_run")
_FOLDER = (
    click.Option(["--out"], metavar="DIR", help="The run folder. It remembers these settings. Default: runs/DATA."),
    click.Option(["--config"], metavar="FILE", help="A TOML file of settings, named as the flags. Flags override it."),
    click.Option(["--forget"], is_flag=True, help="Ignore the settings that the run folder remembers."),
)


class CommandWithSettings(click.Command):
    """Its flags are made when they are first needed, so that ``rsbench --help`` imports nothing heavy."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._own = vars(self).pop("params")

    @cached_property
    def _groups(self) -> dict[str, list[click.Parameter]]:
        groups: dict[str, Any] = {
            title: [self._flag(name, field) for name, field in fields.items() if field.description]
            for title, fields in settings_of(str(self.name)).items()
        }
        groups = {"Options": [*self._own, *_FOLDER]} | groups
        by_name = {flag.name: flag for flags in groups.values() for flag in flags}
        first = [by_name[name] for name in _MOST_USED if name in by_name]
        others = {title: [flag for flag in flags if flag not in first] for title, flags in groups.items()}
        return {"Most used": first} | {title: flags for title, flags in others.items() if flags}

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        return [flag for group in self._groups.values() for flag in group]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in self._groups.items():
            with formatter.section(title):
                formatter.write_dl([*filter(None, (flag.get_help_record(ctx) for flag in group))])

    def _flag(self, setting: str, field: Any) -> click.Option:
        from rsbench.config.fields import Use, traits_of

        name, use = f"--{setting.replace('_', '-')}", traits_of(field).uses.get(str(self.name), Use())
        metavar, text = use.metavar or field.title, use.text or field.description
        if not metavar:
            return click.Option([f"{name}/--no-{name[2:]}"], default=None, help=text)
        if optional := re.fullmatch(r"\[\w+\|(\w+)\]", metavar):  # by itself, the flag means its last choice
            return click.Option([name], metavar=metavar, help=text, is_flag=False, flag_value=optional[1])
        if metavar.endswith("..."):
            return click.Option([name], metavar=metavar.removesuffix("..."), help=f"{text} Repeatable.", multiple=True)
        return click.Option([name], metavar=metavar, help=text)
