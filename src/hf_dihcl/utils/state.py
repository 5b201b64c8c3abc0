"""The base class of components that own a typed state."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

type StateDict = dict[str, Any]


class Stateful[StateT]:
    """A component whose mutable state is the dataclass `state`, with NumPy arrays and JSON values as fields."""

    state: StateT

    def state_dict(self) -> StateDict:
        """Return the fields of `state` by name. Arrays are not copied."""
        return dict(vars(self.state))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the fields of `state` that `state_dict` names."""
        self.state = replace(self.state, **state_dict)  # type: ignore[type-var]
