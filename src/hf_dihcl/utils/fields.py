"""Declare and validate the fields of a config dataclass."""

from collections.abc import Callable
from dataclasses import field
from typing import Any


def declare_field(default: Any, help_text: str) -> Any:
    """Return a dataclass field whose `help_text` is shown by `HfArgumentParser`."""
    return field(default=default, metadata={"help": help_text})


def validate_field(config: Any, name: str, expected_type: Any, predicate: Callable[[Any], bool], expected: str) -> None:
    """Raise `ValueError` unless the field is an `expected_type` that satisfies `predicate`, or its default, None."""
    value = getattr(config, name)
    if value is None and getattr(type(config), name) is None:
        return
    if isinstance(value, bool) or not isinstance(value, expected_type) or not predicate(value):
        raise ValueError(f"{name} must be {expected}, not {value!r}.")


def get_changed_fields(config: Any) -> dict[str, Any]:
    """Return the fields of `config` that differ from their defaults."""
    return {name: value for name, value in vars(config).items() if value != getattr(type(config), name)}
