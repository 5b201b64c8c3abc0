"""Keep a classifier that reads only its first token from computing the others in its last layer."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_dihcl.trainers.layer_packer import LayerPacker
from hf_dihcl.trainers.padding_check import MODEL_ERRORS
from hf_dihcl.utils.attributes import override_attributes

CLASSIFIER_SUFFIXES = ("ForSequenceClassification", "ForImageClassification")
# Other code may read every token, or repeat the layer in the backward pass.
KNOWN_PACKAGES = ("transformers.", "torch.nn.", "peft.", "bitsandbytes.")
# With these flags, more than the logits leaves the model.
OUTPUT_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")
# The check runs one row for each linear module.
MAX_LINEAR_COUNT = 24
# The last layer must cost this many modules for each linear one, whose trimming costs about two.
MIN_MODULE_COST_RATIO = 5


@dataclass
class LastLayerTrimmer:
    """Runs a linear module on the first token alone, once a check has shown that the logits read no other.

    Attributes:
        model: One of transformers' own classifiers, whose choice of token does not depend on the batch.
        candidates: The linear modules of its last layer.
        trimmed_modules: The result of the check. Each call of `train` repeats it.
    """

    model: PreTrainedModel
    packer: LayerPacker
    candidates: list[nn.Module]
    trimmed_modules: list[nn.Module] | None = None

    def __post_init__(self) -> None:
        self._inner_modules = list(self.model.modules())[1:]

    @classmethod
    def from_model(cls, model: nn.Module, packer: LayerPacker) -> Self | None:
        """Return None unless `model` is one of transformers' own classifiers, with no module of the user's."""
        if not (isinstance(model, PreTrainedModel) and type(model).__name__.endswith(CLASSIFIER_SUFFIXES)):
            return None
        definitions = [inspect.unwrap(model.forward), *map(type, list(model.modules())[1:])]
        is_unmodified = all(getattr(each, "__module__", "").startswith(KNOWN_PACKAGES) for each in definitions)
        candidates: list[nn.Module] = [x for x in packer.stack.layers[-1].modules() if isinstance(x, nn.Linear)]
        return cls(model, packer, candidates) if is_unmodified and 0 < len(candidates) <= MAX_LINEAR_COUNT else None

    def is_worthwhile(self, flops: float, module_cost: float) -> bool:
        """Return whether to trim a pass of `flops` operations, and whether no hook or recomputation prevents it."""
        layers = self.packer.stack.layers
        if flops / len(layers) < MIN_MODULE_COST_RATIO * len(self.candidates) * module_cost:
            return False
        return self.trimmed_modules != [] and not any(
            x._forward_hooks or x._forward_pre_hooks or vars(x).get("gradient_checkpointing")
            for x in self._inner_modules
        )

    def check_once(self, inputs: Mapping[str, Any], isolation: AbstractContextManager[None]) -> None:
        """Set `trimmed_modules`, within the `isolate_check` that is passed as `isolation`."""
        if self.trimmed_modules is not None:
            return
        try:
            name = self.model.main_input_name
            row = inputs[name][:1]
            if name == "input_ids":  # a real row may be so short that its first token is also its last
                row = row.new_tensor([[x for x in range(5) if x != self.model.config.pad_token_id]])
            with isolation, torch.no_grad():
                expected = self.model(**{name: row})[0]
                self.trimmed_modules = [x for x in self.candidates if self._can_trim(x, {name: row}, expected)]
        except (AttributeError, *MODEL_ERRORS):
            self.trimmed_modules = []

    @contextmanager
    def trim_last_layer(self) -> Iterator[None]:
        """Within the context, trim every call of `model` that returns no more than the loss and the logits."""
        forward = self.model.forward

        @wraps(forward)  # PEFT reads its signature
        def run_model(*args: Any, **kwargs: Any) -> Any:
            modules = [] if self.packer.stack.has_flag(OUTPUT_FLAGS, kwargs) else self.trimmed_modules or []
            with ExitStack() as overrides:
                for module in modules:
                    overrides.enter_context(
                        override_attributes(module, forward=partial(self._run_linear, module.forward))
                    )
                return forward(*args, **kwargs)

        with override_attributes(self.model, forward=run_model):
            yield

    def _run_linear(self, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        (row_count, width), layout = states.shape[:2], self.packer.active_layout
        positions = (
            layout.first_positions if layout else torch.arange(0, row_count * width, width, device=states.device)
        )
        positions = positions.to(states.device)
        outputs = forward(states.flatten(0, 1).index_select(0, positions))
        zeros = outputs.new_zeros(row_count * width, outputs.shape[1])
        return zeros.index_copy_(0, positions, outputs).unflatten(0, (row_count, width))

    def _can_trim(self, module: nn.Module, inputs: dict[str, Tensor], expected_logits: Tensor) -> bool:
        """Return whether `module` runs once, on the layer's tokens, and NaN in all but the first changes no logit."""
        shapes = []

        def record_shape(module: nn.Module, args: Any, kwargs: Any) -> None:
            shapes.append((args[0] if args else kwargs["hidden_states"]).shape[:-1])

        def insert_nan(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            shapes.append(output.shape[:-1])
            return torch.cat([output[:, :1], output[:, 1:] * torch.nan], 1)

        last_layer = self.packer.stack.layers[-1]
        with (
            last_layer.register_forward_pre_hook(record_shape, with_kwargs=True),
            module.register_forward_hook(insert_nan),
        ):
            logits = self.model(**inputs)[0]
        return (
            len(shapes) == 2 and shapes[0] == shapes[1] and len(shapes[0]) == 2 and torch.equal(logits, expected_logits)
        )
