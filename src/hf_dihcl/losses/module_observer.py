"""Find the submodules that take no part in a loss, so that later passes can run them without a tracer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.jit import ScriptModule


@dataclass
class ModuleObserver:
    """Watches one pass of `model`.

    Attributes:
        count_records: Returns a number that rises with everything that the tracer needs to see.
        is_tracked: Whether the tracer follows a module's outputs, which it can only do if it saw them computed.
    """

    model: nn.Module
    count_records: Callable[[], int]
    is_tracked: Callable[[Any], bool]
    _initial_counts: dict[nn.Module, int] = field(default_factory=dict)
    _traced_modules: set[nn.Module] = field(default_factory=set)

    @contextmanager
    def observe(self) -> Iterator[None]:
        """Watch the calls within the context. Hooks on a module without children would cost more than tracing it."""

        def enter_module(module: nn.Module, args: Any) -> None:
            self._initial_counts[module] = self.count_records()

        def exit_module(module: nn.Module, args: Any, outputs: Any) -> None:
            if self.count_records() != self._initial_counts[module] or self.is_tracked(outputs):
                self._traced_modules.add(module)

        with ExitStack() as stack:
            for module in self.model.modules():
                if next(module.children(), None) is not None and not isinstance(module, ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(enter_module))
                    stack.enter_context(module.register_forward_hook(exit_module))
            yield

    def find_untraced_modules(self) -> tuple[nn.Module, ...]:
        """Return the outermost submodules that were called, and in which the tracer recorded nothing."""
        return tuple(dict.fromkeys(self._iterate_untraced_modules(self.model)))

    def _iterate_untraced_modules(self, parent: nn.Module) -> Iterator[nn.Module]:
        # A recursive closure would be a reference cycle, and keep the tracer's logits until a garbage collection.
        for module in parent.children():
            is_untraced = module in self._initial_counts and module not in self._traced_modules
            yield from [module] if is_untraced else self._iterate_untraced_modules(module)
