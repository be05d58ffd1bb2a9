"""What one command asks for: flags over a settings file, and that over what the run folder remembers."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rsbench.attacks.libraries.own import FROM_PYTHON, name_of
from rsbench.config.axes import combinations_of, is_axis
from rsbench.config.fields import GENERATED, plain
from rsbench.config.settings import FOR_ONE_COMMAND, FOR_ONE_MODEL, Settings, checked_settings, read_settings_file
from rsbench.core.errors import InputError
from rsbench.data.load import NAMES, data_name
from rsbench.data.unlabelled import STAND_IN
from rsbench.models.external.factory import is_file
from rsbench.storage.files import json_bytes, write_atomically
from rsbench.storage.folder import FOLDER_FORMAT, STUDY, RunFolder
from rsbench.storage.store import Store

log = logging.getLogger(__name__)
_SPLITS = {"split", "splits"}
_STAGE_EPS = ("audit_eps", "uncertainty_eps", "certify_eps")
_BELONGS_TO = {
    "model": (*FOR_ONE_MODEL, "expect_clean", "claimed"),
    "data": (
        *("add_set", "ood", "validation", "classes", "samples", "resize", "crop", "interpolation", "expect_clean"),
        *(
            "target",
            "text",
            "ignore",
            "keep",
            "bit_depth",
            "background",
            "decimal",
            "max_tokens",
            "outliers",
            "budget",
            "pool",
            "bounds",
            "fixed",
            "claimed",
            "toward",
            "corruptions",
        ),
    ),
    "backbone": ("pretrained", "backbone_size"),
    "norm": ("claimed", "eps", *_STAGE_EPS, "smoothing"),
    "bounds": ("eps", *_STAGE_EPS, "claimed"),
    "eps": (*_STAGE_EPS, "claimed"),
    "limit": ("audit_limit", "uncertainty_limit", "certify_limit"),
}
_PATHS = ("data_root", "weights", "focal_sets", "classes", "samples", "cache", "competitor")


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
        from_file = _anchored(_renamed(from_file, renamed), config.parent if config else Path())
        self.flags = flags = _anchored(_renamed(given, renamed), Path())
        if flags.keys() & _SPLITS:
            from_file = {name: value for name, value in from_file.items() if name not in _SPLITS}
        asked = from_file | flags
        source = asked.get("data", defaults.get("data", "digits"))
        self.folder = RunFolder(out or Path("runs") / (data_name(source) if isinstance(source, str) else STUDY), store)
        self.folder.check_writable()
        self.parent: Request | None = None
        """A grid that is to be remembered once this run of it is."""
        self.forgetful = False
        """Whether this command's settings are left out of what the folder remembers."""

        memory = {} if forget else self.folder.read("settings.json")
        remembered, filed = dict(memory.get("settings", {})), set(memory.get("from_file", []))
        # A line deleted from the settings file is forgotten, and so is one model's normalisation for another.
        dropped = set(asked) | (filed if config else set())
        dropped |= _SPLITS if asked.keys() & _SPLITS else set()
        for owner, dependants in _BELONGS_TO.items():
            if owner in asked and asked[owner] != remembered.get(owner, Settings.model_fields[owner].default):
                dropped.update(dependants)
        self.recalled = {name: value for name, value in remembered.items() if name not in dropped}
        self.explicit = self.recalled | asked
        self._from_file = (filed - dropped) | (set(from_file) - set(flags))
        self.combinations = combinations_of({**defaults, **self.explicit})
        self.settings = checked_settings(self.combinations[0].settings)

    @property
    def is_study(self) -> bool:
        return bool(self.combinations[0].choice)

    def _named(self, attacks: Any) -> Any:
        """With a text in place of each function, since settings are stored as JSON."""
        if isinstance(attacks, list | tuple):
            names = [self._named(attack) for attack in attacks]
            for name in (name for name in self.functions if names.count(name) > 1):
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
        lasting = {name: value for name, value in self.explicit.items() if name not in FOR_ONE_COMMAND}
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

    def model(spec: str) -> str:
        file, _, factory = spec.rpartition(":")
        if file == "hf" and (base / Path(factory).expanduser()).is_dir():
            return f"hf:{absolute(factory)}"
        if is_file(spec):
            return absolute(spec)
        return f"{absolute(file)}:{factory}" if file.endswith(".py") else spec

    def data(source: str) -> str:
        return absolute(source) if source not in (*NAMES, STAND_IN) and _is_path(source, base) else source

    def anchor(name: str, value: Any) -> Any:
        if isinstance(value, list) and name in (*_PATHS, "model", "ood", "models", "attack", "score"):
            return [anchor(name, part) for part in value]
        if name == "models":
            return {key: anchor(key, part) for key, part in value.items()}
        if name in ("model", "surrogate", "factory", "loss", "backbone", "attack", "score"):
            return model(value)
        if name in ("data", "validation", "ood", "outliers"):
            return data(value)
        return (
            absolute(value) if name in _PATHS or (name == "corruptions" and value not in (None, GENERATED)) else value
        )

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
