"""Run a transformer's layers on packed sequences, while the rest of the model sees the padded batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Self

from torch import Tensor, nn

from hf_dihcl.sampling.packing import Packing
from hf_dihcl.trainers.layer_stack import LayerStack, list_parameter_names
from hf_dihcl.trainers.packed_layout import PackedLayout
from hf_dihcl.utils.attributes import override_attributes

# These outputs come from within a layer, and so would have the packed shape.
INNER_OUTPUT_FLAGS = ("output_attentions", "output_router_logits")
# The operations that build a pass's indices and mask, in modules.
SETUP_MODULE_COUNT = 6


@dataclass
class LayerPacker:
    """Each layer takes and returns the padded shape, so only code within a layer sees the packed one.

    Attributes:
        parameter_names: Those of each layer's `forward`.
        flop_share: The layers' share of the operations on one position.
        max_width: The width up to which a layer's own buffers, such as a causal mask, are known to reach.
        packed_call_count: The number of layers that the last pass ran packed.
        active_layout: The layout of the layer that is running, if that is packed.
    """

    stack: LayerStack
    parameter_names: dict[nn.Module, list[str]]
    flop_share: float
    max_width: int
    packed_call_count: int = 0
    active_layout: PackedLayout | None = None

    @classmethod
    def from_model(cls, model: nn.Module, stack: LayerStack) -> Self:
        lookup_tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        lookup_tables -= {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        layer_size = sum(x.numel() for x in {x for layer in stack.layers for x in layer.parameters()})
        size = sum(x.numel() for x in model.parameters() if x not in lookup_tables)
        max_width = getattr(stack.backbone.config, "max_position_embeddings", None) or 0
        return cls(
            stack, {x: list_parameter_names(x) for x in stack.layers}, layer_size / max(size, layer_size, 1), max_width
        )

    @property
    def module_count(self) -> int:
        """The fixed cost of packing a pass, as the number of modules that take as long to dispatch."""
        return SETUP_MODULE_COUNT + len(self.stack.layers)

    @contextmanager
    def pack_layers(self, packing: Packing, attention_mask: Tensor) -> Iterator[None]:
        """Within the context, pack every call of the backbone that is passed the tensor `attention_mask` itself."""
        forward, self.packed_call_count = self.stack.backbone.forward, 0

        @wraps(forward)
        def run_backbone(*args: Any, **kwargs: Any) -> Any:
            is_same_batch = any(x is attention_mask for x in (*args, kwargs.get("attention_mask")))
            if not is_same_batch or self.stack.has_flag(INNER_OUTPUT_FLAGS, kwargs):
                return forward(*args, **kwargs)
            layout = PackedLayout(packing, attention_mask.shape[1], attention_mask.device)
            with ExitStack() as overrides:
                for layer, names in self.parameter_names.items():
                    run_layer = partial(self._run_layer, layout, layer.forward, names)
                    overrides.enter_context(override_attributes(layer, forward=run_layer))
                return forward(*args, **kwargs)

        with override_attributes(self.stack.backbone, forward=run_backbone):
            yield

    def _run_layer(
        self, layout: PackedLayout, forward: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if len(args) > len(names) or (packed := layout.pack_arguments(arguments)) is None:
            return forward(*args, **kwargs)
        self.packed_call_count += 1
        # Reentrant checkpointing needs positional arguments to stay positional.
        with override_attributes(self, active_layout=layout):
            outputs = forward(*[packed.pop(name) for name in names[: len(args)]], **packed)
        if isinstance(outputs, Tensor):
            return layout.unpack_states(outputs)
        return type(outputs)([layout.unpack_states(outputs[0]), *outputs[1:]])
