"""The image classifier interface of timm, shared by every network in this package."""

from collections.abc import Callable
from typing import Any

from timm.models import build_model_with_cfg, register_model
from torch import Tensor, nn


class Classifier(nn.Module):
    """A convolutional body, pooled to a `grid` x `grid` map, under a linear head.

    Maps images of shape `(batch_size, in_chans, height, width)` to logits of shape `(batch_size, num_classes)`.

    Args:
        body: Maps images to feature maps of shape `(batch_size, channels, map_height, map_width)`.
        channels: The number of channels that `body` outputs.
        num_classes: The number of logits. With 0 the model returns the pooled features.
        grid: The height and width of the pooled map.
    """

    def __init__(self, body: nn.Sequential, channels: int, num_classes: int, grid: int = 1) -> None:
        super().__init__()
        self.num_features = channels
        self.head_hidden_size = channels * grid * grid
        self.body = body
        self.grid = grid
        self.reset_classifier(num_classes)

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head: nn.Module = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        return self.body(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if x.shape[-2:] != (self.grid, self.grid):
            x = nn.functional.adaptive_avg_pool2d(x, self.grid)
        x = x.flatten(1)
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def register_network(name: str, build_network: Callable[..., Classifier], **network_kwargs: Any) -> None:
    """Make `timm.create_model(name)` build `build_network(**network_kwargs)`."""

    def entrypoint(pretrained: bool = False, **kwargs: Any) -> Classifier:
        kwargs["pretrained_cfg"] = kwargs.get("pretrained_cfg") or {"input_size": (3, 32, 32), "classifier": "head"}
        return build_model_with_cfg(build_network, name, pretrained, **{**network_kwargs, **kwargs})

    entrypoint.__name__ = name
    register_model(entrypoint)
