"""All the settings of a run, and the reading of a settings file."""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError, create_model

from rsbench.attacks.context import AttackConfig
from rsbench.attacks.libraries.own import FROM_PYTHON
from rsbench.config.fields import Section, Traits, traits_of, with_underscores
from rsbench.config.sections import AllSections, ExternalModel, ExternalModelConfig, kind_of
from rsbench.core.choices import Kind
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.grid import by_norm, for_norm, parse_grid
from rsbench.core.lexicon import Lexicon
from rsbench.data.dataset import RowRules
from rsbench.data.synonyms import lexicon_of
from rsbench.data.table_files import is_table_file
from rsbench.models.backbones import check_fits
from rsbench.threats import ThreatGrid, find_norm

_MAX_FILE_BYTES = 2**20
PASSED_RULE, PASSED_SYNONYMS = f"{FROM_PYTHON}valid", f"{FROM_PYTHON}synonyms"
FOR_ONE_MODEL = tuple(name for name in ExternalModel.model_fields if name != "expect_clean")
ADDED_SECTIONS: list[type[Section]] = []
"""Those that stages declare in their own files."""


class Settings(AllSections):
    @property
    def kind(self) -> Kind:
        return kind_of(vars(self))

    @property
    def attack_config(self) -> AttackConfig:
        return AttackConfig(self.steps, self.queries, self.effort)

    def row_rules(self, valid: Callable[[Any], Any] | None = None) -> RowRules:
        """``valid`` is the function, if that was passed from Python."""
        if not valid and self.valid == PASSED_RULE:
            raise InputError("This run's rule was passed from Python. Give it again as --valid.")
        return replace(RowRules(**{name: getattr(self, name) for name in vars(RowRules())}), valid=valid or self.valid)

    def lexicon(self, synonyms: Any = None) -> Lexicon | None:
        """``synonyms`` is the table, if that was passed from Python."""
        if self.kind != "text":
            return None
        if synonyms is None and self.synonyms == PASSED_SYNONYMS:
            return replace(lexicon_of(None, self.keep, Path()), source=PASSED_SYNONYMS, look_up=_ask_for_synonyms)
        return lexicon_of(self.synonyms if synonyms is None else synonyms, self.keep, Path(self.data_root))

    @property
    def option_tables(self) -> dict[str, dict[str, Any]]:
        """Those of ``[options]``, with each ``--option`` put in."""
        tables = {model: with_underscores(table, f"[options.{model}]") for model, table in self.options.items()}
        for text in self.option:
            place, _, value = text.partition("=")
            model, name = place.split(".")
            tables.setdefault(model, {})[name.replace("-", "_")] = value
        return tables

    def recorded(self) -> dict[str, Any]:
        """For the manifest: those that may decide a result."""
        unrecorded = {name for name in type(self).model_fields if not traits(name).is_remembered}
        return self.model_dump(mode="json", exclude={"data_root", "cache", *unrecorded})

    def grid(self, text: str | None = None) -> ThreatGrid:
        """That of ``text``, by default the run's own."""
        norm = find_norm(self.norm)
        given = [one for one in (text, self.eps) if one is not None]
        for name in (name for one in given if "=" in one for name in by_norm(one)):
            find_norm(name)
        texts = *(for_norm(one, self.norm) for one in given), norm.default_grid
        eps = parse_grid(next(one for one in texts if one is not None), norm.is_count)
        if not self.bounds and (why := norm.why_too_large(float(eps[-1]))):
            raise InputError(f"{why}.")
        return ThreatGrid(norm, eps)


def settings_type() -> type[Settings]:
    return _extended(*ADDED_SECTIONS) if ADDED_SECTIONS else Settings


def traits(name: str) -> Traits:
    return traits_of(settings_type().model_fields.get(name))


@cache
def _extended(*added: type[Section]) -> Any:
    return create_model("Settings", __base__=(*added, Settings))


def explain(error: ValidationError, known: Mapping[str, object], prefix: str = "") -> InputError:
    """The first of pydantic's complaints, as one plain message."""
    problem = error.errors()[0]
    name, *inside = problem["loc"]
    if name == "models" and len(inside) > 1:
        (_, name, *_), known, prefix = inside, ExternalModelConfig.model_fields, "models."
    if problem["type"] == "missing":
        return InputError(f"Each of [[models]] needs a {name}.")
    name = str(name)
    if problem["type"] == "extra_forbidden":
        return unknown("setting", prefix + name, [prefix + key for key in known] or ["(this model has none)"])
    shown = prefix + name if prefix else f"--{name.replace('_', '-')}"
    return InputError(f"{shown} cannot be {repr(problem['input'])[:200]}. {problem['msg']}.")


def checked_settings(values: Mapping[str, Any]) -> Settings:
    try:
        return settings_type()(**values)
    except ValidationError as error:
        raise explain(error, settings_type().model_fields) from None


def read_settings_file(path: Path) -> dict[str, Any]:
    """A TOML file's settings. Keys may be spelled as flags are, with hyphens."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, the limit for a settings file. Is it the right file?")
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(
            f"Cannot read the settings file {path} ({summary(error)}). It must be TOML saved as UTF-8, "
            'with lines such as eps = "0:0.05".'
        ) from error
    return with_underscores(values, str(path))


def check_kind(settings: Settings) -> None:
    """Refuses the settings that do not go with images, tables or texts."""
    kind = settings.kind
    if settings.text and not settings.target:
        raise InputError("--text also needs --target, the column that holds the classes.")
    lacks_target = not settings.target and is_table_file(Path(settings.data))
    for name, field in Settings.model_fields.items() if not lacks_target else ():
        fits = traits_of(field).fits or kind
        if kind not in ((fits,) if isinstance(fits, str) else fits) and getattr(settings, name) not in (
            field.default,
            "none",
        ):
            raise InputError(f"--{name.replace('_', '-')} does not apply to {kind} data. Leave it out.")
    if settings.freeze_backbone and (kind != "image" or not settings.pretrained):
        raise InputError(
            "--freeze-backbone needs images and --pretrained, with such as --backbone timm:resnet18.a1_in1k."
        )
    if settings.freeze_backbone and settings.augment not in (None, "none"):
        raise InputError(
            "--freeze-backbone computes each image's features once, which rules out --augment. Leave one out."
        )
    if settings.backbone and settings.target:
        check_fits(settings.backbone, kind)


def _ask_for_synonyms(word: str) -> list[str]:
    raise InputError("This run's synonyms were passed from Python. Give them again as --synonyms.")


def take_objects(keywords: dict[str, Any]) -> dict[str, Any]:
    """The rule, the table of synonyms and the scores that were passed from Python. A text takes the place of each."""
    found: dict[str, Any] = {}
    if callable(keywords.get("valid")):
        found["valid"], keywords["valid"] = keywords["valid"], PASSED_RULE
    if isinstance(keywords.get("synonyms"), Mapping):
        found["synonyms"], keywords["synonyms"] = keywords["synonyms"], PASSED_SYNONYMS
    scores = [*asked] if isinstance(asked := keywords.get("score"), list | tuple) else [asked]
    for place, function in ((place, one) for place, one in enumerate(scores) if callable(one)):
        name = getattr(function, "__name__", type(function).__name__)
        spec, passed = FROM_PYTHON + (name if name.isidentifier() else "score"), found.setdefault("scores", {})
        scores[place] = spec if spec not in passed else f"{spec}_{place + 1}"
        passed[scores[place]], keywords["score"] = function, scores
    return found
