"""The properties of a model that decide how its work can be reduced."""

from dataclasses import dataclass
from typing import Any, Self

from accelerate.utils import extract_model_from_parallel
from torch import nn
from torch._dynamo import OptimizedModule
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from hf_dihcl.sampling.cost_model import CostModel

# BigBird switches to full attention for good on a short input, and Reformer's backward pass writes its own gradients.
STATEFUL_MODEL_TYPES = ("big_bird", "bigbird_pegasus", "reformer")


@dataclass(frozen=True)
class ModelProfile:
    """What is known about a model without running it.

    Attributes:
        is_compiled: Whether any part is compiled, so that a new shape would compile it again.
        is_sharded: Whether its parameters are split between processes, so that every pass is a collective.
        is_changed_by_checks: Whether an extra pass, or one of another shape, would leave a change in the model.
        forward_share: The forward pass's share of a training pass. Frozen layers may need no backward pass.
    """

    is_compiled: bool
    is_sharded: bool
    has_batch_norm: bool
    is_changed_by_checks: bool
    forward_share: float
    cost_model: CostModel

    @classmethod
    def from_model(cls, model: nn.Module, device_type: str, is_compiled: bool, is_sharded: bool) -> Self:
        modules, parameters = list(model.modules()), list(model.parameters())
        leaf_count = sum(next(module.children(), None) is None for module in modules)
        trainable_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        embeddings = {module.weight for module in modules if isinstance(module, nn.Embedding)}
        sizes = [(x.numel(), x.requires_grad) for x in parameters if x not in embeddings]
        trainable_share = sum(size for size, is_trainable in sizes if is_trainable) / max(sum(x for x, _ in sizes), 1)
        is_recomputed = getattr(model, "is_activation_checkpointing", False)
        return cls(
            is_compiled=is_compiled or any(map(_is_module_compiled, modules)),
            is_sharded=is_sharded,
            has_batch_norm=any(isinstance(module, _BatchNorm) for module in modules),
            is_changed_by_checks=any(_get_model_type(module) in STATEFUL_MODEL_TYPES for module in modules),
            forward_share=1 / (1 + (2 + is_recomputed) * trainable_share),
            cost_model=CostModel.for_model(device_type, leaf_count, trainable_count),
        )


def _get_model_type(module: nn.Module) -> str | None:
    return getattr(vars(module).get("config"), "model_type", None)


def _is_module_compiled(module: nn.Module) -> bool:
    # transformers compiles flex attention itself.
    has_flex_attention = getattr(getattr(module, "config", None), "_attn_implementation", None) == "flex_attention"
    return has_flex_attention or isinstance(module, OptimizedModule) or module._compiled_call_impl is not None


def unwrap_model(model: Any) -> Any:
    """Return the model within its parallel and compiling wrappers."""
    while isinstance(model, DistributedDataParallel):
        model = model.module
    # Accelerate reads the metadata of installed packages in every call, which takes milliseconds.
    is_wrapped = hasattr(model, "module") or hasattr(model, "_orig_mod")
    return extract_model_from_parallel(model, keep_torch_compile=False) if is_wrapped else model


def is_model_sharded(trainer: Any) -> bool:
    """Return whether the processes share the model's weights. `from_pretrained` can shard one without Trainer."""
    has_shards = trainer.model is not None and any(isinstance(each, DTensor) for each in trainer.model.parameters())
    is_loaded_in_shards = getattr(trainer.model, "is_distributed_loading_by_transformers", False)
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or has_shards or is_loaded_in_shards


class FlopCounter(TorchDispatchMode):
    """Counts the operations of matrix products, convolutions and attention.

    `FlopCounterMode` also hooks every module's backward pass, which does not support `torch.autograd.grad`.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let a function that the model compiles itself run compiled, and leave its fused operations uncounted."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if count_flops := flop_registry.get(getattr(function, "overloadpacket", None)):
            self.count += count_flops(*args, **(kwargs or {}), out_val=result)
        return result
