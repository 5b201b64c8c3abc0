"""Capture each row's penultimate features from the training forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class FeatureHook:
    """Records the input of the model's classifier, or of the module named `module_name`."""

    def __init__(self, model: nn.Module, module_name: str | None) -> None:
        self.module = _find_named_module(model, module_name) if module_name else _find_classifier(model)
        self._features: dict[int, Tensor] = {}  # by device index, since DataParallel's replicas share the hook

    @contextmanager
    def capture_features(self) -> Iterator[None]:
        """Register the hook for the duration of the context."""
        with self.module.register_forward_pre_hook(self._record_input):
            yield

    def pop_features(self, row_count: int) -> Tensor:
        """Return the features of the last pass, of shape `(row_count, width)`. Token and pixel axes are averaged."""
        parts, self._features = [part for _, part in sorted(self._features.items())], {}
        features = torch.cat([part.to(parts[0].device) for part in parts]) if parts and parts[0].ndim else None
        if features is None or features.ndim < 2 or len(features) != row_count:
            raise ValueError(
                f"Diversity needs features for each row, and the model's {type(self.module).__name__} did not receive "
                "them. Set DIHCLConfig(feature_module=...) to a module whose first input has one entry per row."
            )
        axes = {2: (), 3: (1,)}.get(features.ndim, tuple(range(2, features.ndim)))
        return features.float().mean(axes) if axes else features.float()

    def _record_input(self, module: nn.Module, args: Any) -> None:
        if args and isinstance(args[0], Tensor):
            self._features[args[0].get_device()] = args[0].detach()


def _find_named_module(model: nn.Module, name: str) -> nn.Module:
    modules = dict(model.named_modules())
    if name in modules:
        return modules[name]
    # Wrappers such as PEFT's add a prefix to the names.
    for path, module in reversed(modules.items()):
        if path.endswith(f".{name}"):
            return module
    raise ValueError(f"feature_module={name!r} is not a module of the model. The last ones are {list(modules)[-5:]}.")


def _find_classifier(model: nn.Module) -> nn.Module:
    for module in model.modules():
        get_classifier = getattr(module, "get_classifier", None)
        if callable(get_classifier) and isinstance(classifier := get_classifier(), nn.Module):
            return classifier
    linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if not linear_layers:
        raise ValueError("The model has no linear classifier. Name one with DIHCLConfig(feature_module=...).")
    return linear_layers[-1]
