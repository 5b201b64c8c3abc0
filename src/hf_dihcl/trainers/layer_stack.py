"""Find the transformer layers of a model."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class LayerStack:
    """A list of layers that take an `attention_mask`, and the innermost `PreTrainedModel` around it."""

    backbone: PreTrainedModel
    layers: list[nn.Module]

    def has_flag(self, names: tuple[str, ...], arguments: dict[str, Any]) -> bool:
        """Return whether a call's keyword `arguments` or the model's config set one of the flags `names`."""
        return any(arguments.get(name) or getattr(self.backbone.config, name, False) for name in names)


def find_layer_stack(model: nn.Module) -> LayerStack | None:
    """Return the model's stack, or None if it has none or several."""
    stacks = list(_iterate_stacks(model, None))
    return stacks[0] if len(stacks) == 1 else None


def list_parameter_names(module: nn.Module) -> list[str]:
    """Return the parameters of `module.forward` that can be passed by position."""
    parameters = inspect.signature(module.forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _iterate_stacks(module: nn.Module, backbone: PreTrainedModel | None) -> Iterator[LayerStack]:
    backbone, children = module if isinstance(module, PreTrainedModel) else backbone, list(module.children())
    is_list = isinstance(module, nn.ModuleList) and bool(children)
    if backbone and is_list and all("attention_mask" in list_parameter_names(child) for child in children):
        yield LayerStack(backbone, children)
    else:
        for child in children:
            yield from _iterate_stacks(child, backbone)
