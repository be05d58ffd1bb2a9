"""Hashing users' Python code, so that an edit makes stored results stale."""

import contextlib
import dis
import hashlib
import importlib
import importlib.util
import io
import logging
import pickle
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from modulefinder import ModuleFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from rsbench.core.digest import digest
from rsbench.core.errors import summary

log = logging.getLogger(__name__)


def source_digest(file: Any, further: list[str] | None = None) -> str:
    """Read from the code, to find also the user's modules that were loaded earlier or will be inside a function."""
    # A package that was installed with ``pip install -e`` need not be on the search path.
    packages = [Path(_file_of(name)) for name in [*sys.modules] if "." not in name]
    places = [*sys.path, *(str(one.parents[1]) for one in packages if one.name == "__init__.py")]
    further = [place for place in dict.fromkeys(places) if not _is_installed(place)] if further is None else further
    finder = ModuleFinder([str(Path(file).absolute().parent), str(Path.cwd()), *further], excludes=["rsbench"])
    finder.run_script(file)
    files = [getattr(found, "__file__", None) for found in finder.modules.values()]
    return digest(sorted(Path(file).read_bytes().hex() for file in files if file))


def own_folders() -> list[Path]:
    """Those on the search path that hold the user's code, and no installed library."""
    return [Path(place).absolute() for place in sys.path if not _is_installed(place)]


def code_digest(function: Callable[..., Any]) -> str:
    """Of a callable in memory: its code, and every value and function of the user's that it refers to."""
    try:
        _CodePickler(stream := io.BytesIO()).dump(function)
    except Exception as error:
        log.warning("%r cannot be hashed (%s), so its stored results are not reused.", function, summary(error))
        return uuid.uuid4().hex
    return hashlib.sha256(stream.getvalue()).hexdigest()[:24]


class _CodePickler(pickle.Pickler):
    """Pickle stores functions by name, and tensors with their address. This stores what decides their behaviour."""

    def persistent_id(self, value: Any) -> Any:
        return sorted(map(repr, value)) if isinstance(value, set | frozenset) else None  # whose order is not fixed

    def reducer_override(self, value: Any) -> Any:
        state: Any
        if isinstance(value, Tensor):
            state = digest(value)
        elif isinstance(value, CodeType):
            state = value.co_code, value.co_consts, value.co_names
        elif isinstance(value, ModuleType):
            version = value.__name__, str(vars(value).get("__version__"))
            state = source_digest(value.__file__) if _is_users(value) else version
        elif isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            used = _used_by(value) if not _is_installed(value.__code__.co_filename) else []
            state = value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
        elif isinstance(value, type) and not _is_installed(_file_of(value.__module__)):
            own = vars(value).items()
            state = value.__bases__, {name: part for name, part in own if callable(part) or name[0] != "_"}
        elif isinstance(value, property | staticmethod | classmethod):
            state = getattr(value, "fget", None) or getattr(value, "__func__", None)
        elif hasattr(type(value), "cache_info"):
            state = value.__wrapped__
        else:
            return NotImplemented
        return list, (), [state]


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(inner for part in code.co_consts if isinstance(part, CodeType) for inner in _codes(part))]


def _used_by(function: FunctionType) -> list[Any]:
    """The globals that it names, the user's modules that it imports, and what it names in either kind of module."""
    names = dict.fromkeys(name for code in _codes(function.__code__) for name in code.co_names)
    used = [*_imported_by(function), *(function.__globals__[name] for name in names if name in function.__globals__)]
    for module in used:  # which grows, to reach ``package.module.value``
        if isinstance(module, ModuleType) and _is_users(module):
            found = [vars(module)[name] for name in names if name in vars(module)]
            used += [one for one in found if not (isinstance(one, ModuleType) and any(one is old for old in used))]
    return used


def _imported_by(function: FunctionType) -> Iterator[ModuleType]:
    steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
    for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
        for full in (name, f"{function.__globals__.get('__package__')}.{name}".rstrip(".")):
            with contextlib.suppress(ImportError, ValueError):  # the call will report it, if it gets that far
                top = importlib.util.find_spec(full.partition(".")[0])
                if top and top.name not in sys.stdlib_module_names and not _is_installed(top.origin or ""):
                    yield importlib.import_module(full)


def _is_users(module: ModuleType) -> bool:
    file = _file_of(module.__name__)
    return file.endswith(".py") and not _is_installed(file)


def _file_of(module: str) -> str:
    file = vars(sys.modules.get(module, sys)).get("__file__") or ""
    return sysconfig.get_path("stdlib") if module in sys.stdlib_module_names else file


def _is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith(
        ("<frozen", str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib")))
    )
