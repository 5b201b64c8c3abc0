"""Temporary overrides of an object's attributes."""

from contextlib import AbstractContextManager
from typing import Any


def override_attributes(target: Any, **values: Any) -> AbstractContextManager[None]:
    """Set instance attributes of `target` for the duration of the context, then restore the previous ones."""
    return _AttributeOverride(vars(target), values)


class _AttributeOverride:
    """Every step enters several of these, and a class is cheaper than a generator."""

    __slots__ = ("_attributes", "_previous_values", "_values")

    def __init__(self, attributes: dict[str, Any], values: dict[str, Any]) -> None:
        self._attributes, self._values = attributes, values

    def __enter__(self) -> None:
        attributes = self._attributes
        self._previous_values = {name: attributes[name] for name in self._values if name in attributes}
        attributes.update(self._values)

    def __exit__(self, *_: object) -> None:
        for name in self._values:
            del self._attributes[name]
        self._attributes.update(self._previous_values)
