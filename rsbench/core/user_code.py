"""Running users' Python code."""

import contextlib
import importlib
import importlib.util
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from rsbench.core.code_digest import own_folders
from rsbench.core.compute import is_out_of_memory
from rsbench.core.errors import InputError, summary, unknown
from rsbench.core.seeds import seeded

log = logging.getLogger(__name__)
_users_modules: set[str] = set()
_folders: list[Path] = []


def load_module(where: str, flag: str) -> ModuleType:
    """``where`` is ``FILE.py`` or ``package.module``."""
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise InputError(f"The {flag} file {where} does not exist. Check the path in --{flag}.")
    packages = _packages_around(Path(where).absolute()) if is_file else []
    folders = ([Path(where).absolute().parent] if is_file else []) + [Path.cwd(), *(top.parent for top in packages[:1])]
    with importing_from(folders), users_code(f"Importing {where}"), seeded(0):
        return _run_file(Path(where), packages) if is_file else importlib.import_module(where)


def load_function(spec: str, flag: str, forms: str = "FILE.py:function") -> tuple[Callable[..., Any], ModuleType]:
    """(the function, its module)."""
    where, _, name = spec.rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f"Cannot read the {flag} {spec!r}. Name its function: {forms}.")
    home = load_module(where, flag)
    if not callable(function := getattr(home, name, None)):
        offered = [key for key, value in vars(home).items() if getattr(value, "__module__", "") == home.__name__]
        raise unknown(f"function in {where}", name, offered or ["(it defines none)"])
    return function, home


def loaded_sources(home: ModuleType) -> list[str]:
    """Of a module that was just loaded, and of the user's own modules that it imported."""
    files = {getattr(sys.modules.get(key), "__file__", None) for key in (home.__name__, *_users_modules)}
    return sorted(Path(file).read_bytes().hex() for file in files if file and Path(file).is_file())


def _packages_around(file: Path) -> list[Path]:
    """The outermost first."""
    return [*takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents)][::-1]


def _run_file(path: Path, packages: list[Path]) -> ModuleType:
    """Inside its packages, so that its relative imports work."""
    name = ".".join([*(folder.name for folder in packages), f"rsbench_model_{path.stem}"])
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def importing_from(folders: list[Path] | None) -> Iterator[None]:
    """Two users' projects may each have a ``models`` package, and code may have been edited since it was loaded.

    So the last project's modules are forgotten. With no ``folders``, that project goes on.
    """
    if folders:
        for key in _users_modules:
            sys.modules.pop(key, None)
        _users_modules.clear()
        _folders[:] = folders
    # The folders stay on the path, for imports inside ``forward``.
    sys.path[:] = dict.fromkeys([*map(str, _folders), *sys.path])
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
        _users_modules.update(key for key in set(sys.modules) - before if _lies_in(key, [*_folders, *own_folders()]))


def _lies_in(key: str, folders: list[Path]) -> bool:
    """Whether a module is the project's own. A virtual environment inside the project does not count."""
    top = key.partition(".")[0]
    homes = ((folder / top, folder / f"{top}.py") for folder in folders)
    root = vars(sys.modules.get(top, sys))
    places = [Path(place) for place in (root.get("__file__"), *root.get("__path__", ())) if place]
    return top != "rsbench" and any(place in home for home in homes for place in places)


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__)[2:] if Path(f.filename).is_file()]
        own = [frame for frame in frames if "site-packages" not in frame.filename and "importlib" not in frame.filename]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise InputError(f"{doing} failed{place} ({summary(error)}). Mend that, and run again.") from error
