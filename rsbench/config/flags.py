"""Settings, written as the flags that give them."""

from collections.abc import Iterator, Mapping
from typing import Any

from rsbench.config.settings import settings_type


def as_flags(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        flag, is_repeatable = name.replace("_", "-"), (settings_type().model_fields[name].title or "").endswith("...")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            for part in value if is_repeatable else [value]:
                yield f"--{flag}"
                yield ",".join(map(str, part)) if isinstance(part, tuple | list) else str(part)
