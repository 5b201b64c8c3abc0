"""Record the reductions in a loss, so that any loss can be split into rows without being computed again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._pytree import tree_iter

from hf_dihcl.losses.module_observer import ModuleObserver

MEAN_FUNCTIONS = (torch.mean, Tensor.mean, torch.nanmean, Tensor.nanmean)
SUM_FUNCTIONS = (torch.sum, Tensor.sum)
MATRIX_PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
PERMUTING_FUNCTIONS = (Tensor.__getitem__, Tensor.roll, torch.roll, Tensor.flip, torch.flip)
# Arguments with which a loss in `torch.nn.functional` departs from the standard one.
CUSTOM_ARGUMENTS = ("weight", "pos_weight", "label_smoothing")


@dataclass
class Reduction:
    """One call that reduced data-dependent terms to a scalar.

    Attributes:
        edge: The position of the scalar in the autograd graph. Unlike the scalar, in-place operations do not change it.
        mask: The latest boolean index that was applied before the call, which may have selected the terms.
        is_in_model: Whether the call was made in the model's `forward`.
        rows: The row of each term, if `index_select` has reordered them.
    """

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    edge: GradientEdge
    mask: Tensor | None
    is_in_model: bool
    rows: Tensor | None = None

    @property
    def is_mean(self) -> bool:
        return self.function in MEAN_FUNCTIONS or self.kwargs.get("reduction") in ("mean", "batchmean")

    @property
    def is_standard(self) -> bool:
        """Whether this is an unweighted loss of `torch.nn.functional` that the model computed itself."""
        values = (self.kwargs.get(name) for name in CUSTOM_ARGUMENTS)
        is_custom = any(isinstance(value, Tensor) or value for value in values)
        return self.is_in_model and "reduction" in self.kwargs and not is_custom

    def compute_terms(self) -> tuple[Tensor, Tensor]:
        """Return the terms, and each one's contribution to the denominator of their mean. The shapes are equal."""
        if "reduction" not in self.kwargs:
            return self.args[0].float(), torch.ones_like(self.args[0], dtype=torch.float32)
        args = [arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in self.args]
        terms = self.function(*args, **self.kwargs | {"reduction": "none"})
        if self.kwargs["reduction"] == "batchmean":
            terms = terms.reshape(len(terms), -1).sum(1)
        if self.function is functional.ctc_loss and self.is_mean:
            terms = terms / torch.as_tensor(args[3], device=terms.device).clamp(min=1)
        if self.function in (functional.cross_entropy, functional.nll_loss) and not args[1].is_floating_point():
            is_valid, class_weights = args[1] != self.kwargs["ignore_index"], self.kwargs["weight"]
            return terms, is_valid.float() if class_weights is None else is_valid * class_weights[args[1] * is_valid]
        return terms, torch.ones_like(terms)


@torch.compiler.assume_constant_result
def _is_compiling_full_graph() -> bool:
    """Return whether `fullgraph=True` forbids the graph breaks that recording an operation needs."""
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph)


class LossTracer(TorchFunctionMode):
    """Records the reductions of one call of `compute_loss`.

    Attributes:
        reductions: The reductions, in call order. Those of parameters alone, such as weight decay, are left out.
        has_row_pairs: Whether an operation combined every row with others, as in-batch negatives and mixup do.
        has_parameter_terms: Whether a scalar was computed from parameters alone.
        divides_by_item_count: Whether `item_count`, the argument `num_items_in_batch`, was part of a division.
    """

    def __init__(self, row_count: int, item_count: Any = None) -> None:
        super().__init__()
        self.item_count, self.divides_by_item_count = item_count, False
        self.row_count, self.has_row_pairs, self.has_parameter_terms = row_count, False, False
        self.reductions: list[Reduction] = []
        self._mask: Tensor | None = None
        self.untraced_modules: Sequence[nn.Module] = ()
        self._model_depth = self._mask_count = 0
        self._pauses: list[bool] = []  # for each untraced module that is running, whether it left this mode
        self._scalar_stacks: list[Tensor] = []  # whose reduction only adds up other terms
        self._selections: dict[int, tuple[Tensor, Tensor]] = {}  # vectors of selected rows, and those rows, by id
        self._parameter_functions: dict[int, Tensor] = {}  # tensors that depend on parameters alone, by id

    @contextmanager
    def trace(
        self, model: nn.Module, untraced_modules: Sequence[nn.Module] | None, reshaped_modules: Sequence[nn.Module] = ()
    ) -> Iterator[None]:
        """Record within the context.

        Args:
            model: The model that `compute_loss` is called with.
            untraced_modules: These run at full speed, unrecorded. With None, all are recorded, and the attribute of
                the same name receives those that need not be.
            reshaped_modules: These are never recorded, because their first axis does not run over the rows.
        """

        @torch.compiler.disable
        def enter_model(*_: Any) -> None:
            self._model_depth += 1

        @torch.compiler.disable
        def exit_model(*_: Any) -> None:
            self._model_depth -= 1

        @torch.compiler.disable
        def pause(*_: Any) -> None:
            # Only the innermost mode can be left. It is another within an untraced module, or under `torch.device`.
            self._pauses.append(_get_current_function_mode() is self)
            if self._pauses[-1]:
                self.__exit__(None, None, None)

        @torch.compiler.disable
        def resume(*_: Any) -> None:
            if self._pauses.pop():
                self.__enter__()

        with ExitStack() as stack:
            stack.enter_context(model.register_forward_pre_hook(enter_model, prepend=True))
            stack.enter_context(model.register_forward_hook(exit_model, always_call=True))
            for module in (*(untraced_modules or ()), *reshaped_modules):
                stack.enter_context(module.register_forward_pre_hook(pause, prepend=True))
                stack.enter_context(module.register_forward_hook(resume, always_call=True))
            if untraced_modules is None:
                observer = ModuleObserver(model, self._count_records, self._has_parameter_function)
                stack.enter_context(observer.observe())
            with self:
                yield
        if untraced_modules is None:
            self.untraced_modules = observer.find_untraced_modules()

    def _count_records(self) -> int:
        return len(self.reductions) + len(self._selections) + len(self._scalar_stacks) + self._mask_count

    def _has_parameter_function(self, outputs: Any) -> bool:
        return any(id(each) in self._parameter_functions for each in tree_iter(outputs))

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling() and _is_compiling_full_graph():
            return result
        self.has_row_pairs |= self._permutes_rows(function, args, kwargs)
        if self.item_count is not None and any(arg is self.item_count for arg in args):
            self.divides_by_item_count |= "div" in getattr(function, "__name__", "")
        if isinstance(result, Tensor) and result.requires_grad:
            self._record_call(function, args, kwargs, result)
        return result

    def _record_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> None:
        operands = [
            x for arg in args for x in (arg if isinstance(arg, list | tuple) else (arg,)) if isinstance(x, Tensor)
        ]
        if result.ndim == 1 and (rows := self._find_selected_rows(function, operands, result)) is not None:
            self._selections[id(result)] = result, rows
        data = [x for x in operands if not isinstance(x, nn.Parameter) and id(x) not in self._parameter_functions]
        # A constant of a parameter's own shape, such as its initial value, is not data.
        is_elementwise = function not in MATRIX_PRODUCTS and all(x.shape == result.shape for x in operands)
        if len(data) < len(operands) and all(is_elementwise and not x.requires_grad for x in data):
            self._parameter_functions[id(result)] = result
            self.has_parameter_terms |= result.ndim == 0
        elif (
            function is torch.stack
            and len(operands) != self.row_count
            and all(x.ndim == 0 for x in operands)
            or function is Tensor.expand
            and args[0].ndim == 0
        ):
            self._scalar_stacks.append(result)
        elif result.ndim == 0:
            is_reduction = "reduction" in kwargs or function in MEAN_FUNCTIONS + SUM_FUNCTIONS
            if is_reduction and data and data[0].ndim > 0 and not any(data[0] is x for x in self._scalar_stacks):
                edge, is_in_model = get_gradient_edge(result), self._model_depth > 0
                _, rows = self._selections.get(id(data[0]), (None, None))
                self.reductions.append(Reduction(function, args, kwargs, edge, self._mask, is_in_model, rows))
        elif function in (Tensor.__getitem__, Tensor.masked_select, torch.masked_select):
            if len(operands) > 1 and operands[1].dtype == torch.bool:
                self._mask, self._mask_count = operands[1], self._mask_count + 1
        elif len(data) == len(operands) > 1:
            # If there are as many features as rows, a product of two activations has no axis of a new size.
            is_square = all(x.requires_grad and x.shape == (self.row_count, self.row_count) for x in data)
            is_square_product = function in MATRIX_PRODUCTS and is_square and self.row_count > 1
            self.has_row_pairs |= is_square_product or self._is_pairwise(result, data)

    def _find_selected_rows(self, function: Any, operands: list[Tensor], result: Tensor) -> Tensor | None:
        """Follow rows through `index_select`, elementwise operations and `cat`, as KTO splits and rejoins them."""
        if function in (torch.index_select, Tensor.index_select) and operands[0].shape == (self.row_count,):
            return operands[-1]
        rows = [self._selections[id(x)][1] for x in operands if id(x) in self._selections]
        if not rows:
            return None
        selected_rows = torch.cat(rows) if function is torch.cat else rows[0]
        return selected_rows if len(selected_rows) == len(result) else None

    def _is_pairwise(self, result: Tensor, operands: list[Tensor]) -> bool:
        """Return whether `result` has a new second axis over the rows, or over several candidates for each row."""
        if not (2 <= result.ndim <= 3 and len(result) == self.row_count > 1):
            return False
        multiple, remainder = divmod(result.shape[1], self.row_count)
        is_new_axis = not remainder and all(x.shape[:2] != result.shape[:2] for x in operands)
        # Attention pooling also creates an axis, but from operands of which none has one entry per candidate.
        has_candidates = any(x.ndim == 2 and result.shape[1] in x.shape and x.requires_grad for x in operands)
        return (
            is_new_axis
            and (multiple == 1 or has_candidates)
            and all(len(x) == 1 or x.ndim <= 2 or x.shape[1] == 1 for x in operands)
        )

    def _permutes_rows(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether a call pairs each row with another, as mixup and sorted losses do."""
        if function in (torch.sort, Tensor.sort):
            return args[0].requires_grad and args[0].shape == (self.row_count,) and self.row_count > 1
        if function not in PERMUTING_FUNCTIONS or args[0].shape[:1] != (self.row_count,) or self.row_count < 3:
            return False
        if function is not Tensor.__getitem__:
            return kwargs.get("dims", args[-1]) in (0, (0,), [0])
        index = args[1]
        if not (isinstance(index, Tensor) and index.dtype == torch.long and index.shape == (self.row_count,)):
            return False
        identity = torch.arange(self.row_count, device=index.device)
        return torch.equal(index.sort().values, identity) and not torch.equal(index, identity)
