"""What one command asks for: flags over a settings file, and that over what the run folder remembers."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rsbench.attacks.libraries.own import FROM_PYTHON, name_of
from rsbench.config.axes import combinations_of, is_axis
from rsbench.config.fields import GENERATED, plain, traits_of
from rsbench.config.settings import (
    PASSED_SYNONYMS,
    checked_settings,
    read_settings_file,
    settings_type,
    take_objects,
    traits,
)
from rsbench.core.deadline import QueryBudget
from rsbench.core.errors import InputError, OtherTask
from rsbench.data.load import NAMES, data_name
from rsbench.data.unlabelled import STAND_IN
from rsbench.models.external.loaders import anchored
from rsbench.storage import migrations
from rsbench.storage.files import json_bytes, write_atomically
from rsbench.storage.folder import FOLDER_FORMAT, STUDY, RunFolder
from rsbench.storage.store import Store

log = logging.getLogger(__name__)
_SPLITS = {"split", "splits"}


class Request:
    """Making one writes nothing. The command's own ``defaults`` lie below all else, and are not remembered."""

    def __init__(
        self,
        given: Mapping[str, Any],
        out: Path | None,
        config: Path | None,
        forget: bool,
        store: Store | None = None,
        defaults: Mapping[str, Any] = {},
        renamed: Mapping[str, str] = {},
    ) -> None:
        from_file = read_settings_file(config) if config else {}
        if config and "out" in from_file:
            named = config.parent / Path(str(from_file.pop("out"))).expanduser()
            out = out or named
        self.functions: dict[str, Callable[..., Any]] = {}
        """The attacks that were passed from Python."""
        given = {**given, "attack": self._named(given.get("attack"))}
        self.objects = take_objects(given)
        from_file = _anchored(_renamed(from_file, renamed), config.parent if config else Path())
        self.flags = flags = _anchored(_renamed(given, renamed), Path())
        if flags.keys() & _SPLITS:
            from_file = {name: value for name, value in from_file.items() if name not in _SPLITS}
        asked = from_file | flags
        source = asked.get("data", defaults.get("data", "digits"))
        self.folder = RunFolder(out or Path("runs") / (data_name(source) if isinstance(source, str) else STUDY), store)
        if self.folder.is_on_disk:
            self.folder.check_writable()
        self.parent: Request | None = None
        """A grid that is to be remembered once this run of it is."""
        self.forgetful = False
        """Whether this command's settings are left out of what the folder remembers."""

        memory = {} if forget else migrations.memory(self.folder.read("settings.json"), self.folder.stages, source)
        remembered, filed = dict(memory.get("settings", {})), set(memory.get("from_file", []))
        # A line deleted from the settings file is forgotten, and so is one model's normalisation for another.
        dropped = set(asked) | (filed if config else set())
        dropped |= _SPLITS if asked.keys() & _SPLITS else set()
        fields = settings_type().model_fields
        changed = {name for name in asked.keys() & fields if asked[name] != remembered.get(name, fields[name].default)}
        dropped |= {name for name, field in fields.items() if changed.intersection(traits_of(field).reset_by)}
        self.recalled = {name: value for name, value in remembered.items() if name not in dropped}
        self.explicit = self.recalled | asked
        self._from_file = (filed - dropped) | (set(from_file) - set(flags))
        self.combinations = combinations_of({**defaults, **self.explicit})
        self.settings = checked_settings(self.combinations[0].settings)
        self.budget = QueryBudget(self.settings.max_queries)

    @property
    def is_study(self) -> bool:
        return bool(self.combinations[0].choice)

    def settle_task(self, found: OtherTask) -> None:
        """Takes the task that the labels have shown, unless one was asked for."""
        if self.settings.task or self.is_study:
            raise found
        self.explicit["task"] = self.combinations[0].settings["task"] = found.task
        self.settings = checked_settings(self.combinations[0].settings)

    def _named(self, attacks: Any) -> Any:
        """With a text in place of each function, since settings are stored as JSON."""
        if isinstance(attacks, list | tuple):
            names = [self._named(attack) for attack in attacks]
            if name := next((name for name in self.functions if names.count(name) > 1), None):
                raise InputError(f"The attack {name.removeprefix(FROM_PYTHON)!r} is listed twice. Keep one.")
            return names
        if not callable(attacks):
            return attacks
        if self.functions.setdefault(spec := FROM_PYTHON + name_of(attacks), attacks) != attacks:
            raise InputError(f"Two attacks would share the row {name_of(attacks)!r}. Give them different names.")
        return spec

    def remember(self) -> None:
        """Call once the settings are known to be good, so that a killed run resumes with ``--out`` alone."""
        path, store = self.folder.path, self.folder.store
        self.folder.claim()
        if self.recalled:
            shown = ", ".join(f"{name}={_shown(value)}" for name, value in self.recalled.items())
            log.info("Remembered by %s (--forget drops them): %s", path, shown)
        lasting = {name: value for name, value in self.explicit.items() if traits(name).is_remembered}
        memory = {"format": FOLDER_FORMAT, "settings": lasting, "from_file": sorted(self._from_file)}
        if (place := Path(os.path.relpath(store.root, path)).as_posix()) != "store":
            memory["store"] = place
        if self.parent:
            self.parent.remember()
        if not self.forgetful or ("store" in memory and not (path / "settings.json").exists()):
            write_atomically({path / "settings.json": json_bytes(memory)})


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Those that are given. They are checked first, so that a mistake is called by the name under which it was made."""
    given = {name: plain(value) for name, value in values.items() if value is not None}
    if isinstance(norm := given.get("norm"), str) and "," in norm:
        given["norm"] = [name.strip() for name in norm.split(",")]
    checked_settings({name: given[name] for name in given.keys() & names})
    return {names.get(name, name): value for name, value in given.items()}


def _shown(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "factory" in part for part in value):
        value = [part.get("name") or part["factory"] for part in value]
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _anchored(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Settings in one spelling, with absolute paths, so that they mean the same from any working folder."""

    def absolute(path: str) -> str:
        return os.path.normpath((base / Path(path).expanduser()).absolute())

    def data(source: str) -> str:
        return absolute(source) if source not in (*NAMES, STAND_IN) and _is_path(source, base) else source

    anchors: dict[str | None, Callable[[Any], Any]] = {
        "file": lambda path: path if path in (None, GENERATED, PASSED_SYNONYMS) else absolute(path),
        "code": lambda spec: anchored(spec, absolute),
        "data": data,
    }

    def anchor(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(name, part) for part in value]
        if name == "models":
            return {key: anchor("model" if key == "factory" else key, part) for key, part in value.items()}
        return anchors.get(traits(name).names, lambda value: value)(value)

    def spelled(name: str, value: Any) -> Any:
        dumped = checked_settings({name: value}).model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return anchor(name, dumped.get(name))

    combinations_of(values)  # checks them
    return {
        name: [spelled(name, part) for part in value] if is_axis(name, value) else spelled(name, value)
        for name, value in values.items()
        if name != "options"
    } | {name: value for name, value in values.items() if name == "options"}


def _is_path(value: str, base: Path) -> bool:
    """Otherwise it is a mistyped name, which the message should quote as it was typed."""
    return bool(Path(value).suffix) or len(Path(value).parts) > 1 or (base / value).exists()
