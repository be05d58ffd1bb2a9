"""From ``FILE.py:factory``, ``package.module:factory`` or ``timm:NAME`` to a module."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest import mock

from torch import nn

from rsbench.core.digest import digest
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.seeds import seeded
from rsbench.models.backbones import timm_model

FORMS = "FILE.py:factory, package.module:factory or timm:NAME"
_users_modules: set[str] = set()


@dataclass(frozen=True)
class Built:
    module: nn.Module
    source: str
    """A hash of the code that was loaded to build it."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


def is_foreign(spec: str) -> bool:
    return ":" in spec or spec.endswith(".py")


def row_name(spec: str) -> str:
    return spec if spec.startswith("timm:") else spec.rpartition(":")[2]


def build(spec: str, pretrained: bool) -> Built:
    """Factories run seeded, so that one whose weights are random gives the same model each time."""
    if spec.startswith("timm:"):
        with seeded(0):
            module = timm_model(spec.removeprefix("timm:"), pretrained=pretrained)
        config = getattr(module, "pretrained_cfg", {})
        return Built(module, spec, config.get("mean"), config.get("std"))
    where, _, name = spec.rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f"Cannot read the model {spec!r}. Name the function that builds it: {FORMS}.")
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise InputError(f"The model file {where} does not exist. Check the path in --model.")
    with _importing_from([Path(where).absolute().parent, Path.cwd()] if is_file else [Path.cwd()]):
        with _users_code(f"Importing {where}"), seeded(0):
            home = _run_file(Path(where)) if is_file else importlib.import_module(where)
        if not callable(factory := getattr(home, name, None)):
            offered = [key for key, value in vars(home).items() if getattr(value, "__module__", "") == home.__name__]
            raise unknown(f"factory in {where}", name, offered or ["(it defines none)"])
        with _users_code(f"Calling {name}() with no arguments"), seeded(0):
            module = factory()
    if not isinstance(module, nn.Module):
        raise InputError(f"{name}() returned a {type(module).__name__}. It must return a torch.nn.Module.")
    files = {getattr(sys.modules.get(key), "__file__", None) for key in (home.__name__, *_users_modules)}
    sources = sorted(Path(file).read_bytes().hex() for file in files if file and Path(file).is_file())
    return Built(module, digest([name, sources]))


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"rsbench_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _importing_from(folders: list[Path]) -> Iterator[None]:
    """Two users' projects may each have a ``models`` package, and code may have been edited since it was loaded."""
    for key in _users_modules:
        sys.modules.pop(key, None)
    _users_modules.clear()
    # The folders stay on the path, for imports inside ``forward``.
    sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    importlib.invalidate_caches()
    before = set(sys.modules)
    try:
        # Bytecode is checked by size and whole seconds, which can miss a quick edit; so none is written.
        with (
            mock.patch.object(sys, "dont_write_bytecode", True),
            mock.patch.object(sys, "argv", sys.argv[:1]),
        ):
            yield
    finally:
        _users_modules.update(key for key in set(sys.modules) - before if _lies_in(key, folders))


def _lies_in(key: str, folders: list[Path]) -> bool:
    """Whether a module is the project's own. A virtual environment inside the project does not count."""
    top = key.partition(".")[0]
    homes = ((folder / top, folder / f"{top}.py") for folder in folders)
    root = vars(sys.modules.get(top, sys))
    places = [Path(place) for place in (root.get("__file__"), *root.get("__path__", ())) if place]
    return top != "rsbench" and any(place in home for home in homes for place in places)


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__)[2:] if Path(f.filename).is_file()]
        own = [frame for frame in frames if "site-packages" not in frame.filename and "importlib" not in frame.filename]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise InputError(f"{doing} failed{place} ({summary(error)}). Mend that, or check --model.") from error
