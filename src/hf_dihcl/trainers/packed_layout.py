"""Convert the arguments and the result of a transformer layer between the padded and the packed shape."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_dihcl.sampling.packing import Packing


class PackedLayout:
    """The conversions of one pass. A tensor that several layers are passed is converted once.

    Args:
        packing: The layout of the sequences.
        padded_width: The width of the padded batch.
        device: The device of the batch.
    """

    def __init__(self, packing: Packing, padded_width: int, device: torch.device) -> None:
        self._sources, self._sequences, self._targets = (
            torch.from_numpy(x).to(device, non_blocking=True) for x in packing.build_indices(padded_width)
        )
        self._converted: dict[str, tuple[Any, int, Any]] = {}  # the last value by name, its version, and the result

    @property
    def first_positions(self) -> Tensor:
        """The flat packed position of each sequence's first column."""
        return self._targets[:, 0]

    def pack_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return a layer's arguments in the packed shape, or None if one has no known conversion."""
        sequence_count, width = self._targets.shape
        states, mask = arguments.get("hidden_states"), arguments.get("attention_mask")
        if not (isinstance(states, Tensor) and states.shape[:-1] == (sequence_count, width)):
            return None
        if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[3] == width):
            return None
        names = [name for name, x in arguments.items() if isinstance(x, tuple) or getattr(x, "ndim", 0) > 0]
        if not all(name in CONVERTERS for name in names):
            return None
        return {**arguments, **{name: self._convert(name, arguments[name]) for name in names}}

    def unpack_states(self, packed: Tensor) -> Tensor:
        """Return a layer's output in the padded shape. If the next layer is passed that, it gets `packed` itself."""
        padded = _select_positions(packed, self._targets)
        self._converted["hidden_states"] = padded, padded._version, packed
        return padded

    def _convert(self, name: str, value: Any) -> Any:
        version = getattr(value, "_version", 0)  # counts the changes in place
        last_value, last_version, result = self._converted.get(name, (None, 0, None))
        if last_value is not value or last_version != version:
            self._converted[name] = value, version, (result := CONVERTERS[name](self, value))
        return result

    def _pack_positions(self, values: Tensor) -> Tensor:
        """Pack a tensor of shape `(sequence_count or 1, padded_width, ...)`."""
        return _select_positions(values.expand(*self._targets.shape, *values.shape[2:]), self._sources)

    def _pack_pairs(self, values: Tensor) -> Tensor:
        """Pack a tensor that broadcasts to `(sequence_count, head_count, padded_width, padded_width)`."""
        (sequence_count, width), sources = self._targets.shape, self._sources.to(values.device)
        values, columns = values.expand(sequence_count, -1, width, width), sources % width
        return values[sources[:, :, None] // width, :, columns[:, :, None], columns[:, None]].movedim(3, 1)

    def _pack_mask(self, mask: Tensor) -> Tensor:
        """Keep the mask within each sequence, which may be causal or a sliding window, and hide the other sequences."""
        sequences = self._sequences.to(mask.device)
        hidden_value = torch.finfo(mask.dtype).min if mask.is_floating_point() else 0
        return self._pack_pairs(mask).masked_fill(sequences[:, None, :, None] != sequences[:, None, None], hidden_value)


# By the name of a layer's parameter.
CONVERTERS: Mapping[str, Callable[[PackedLayout, Any], Any]] = frozendict(
    hidden_states=PackedLayout._pack_positions,
    position_ids=PackedLayout._pack_positions,
    position_embeddings=lambda layout, tensors: tuple(map(layout._pack_positions, tensors)),
    attention_mask=PackedLayout._pack_mask,
    position_bias=PackedLayout._pack_pairs,
    # DeBERTa's layers have one table for all positions, and build the distances that they are not passed.
    rel_embeddings=lambda layout, table: table,
    relative_pos=lambda layout, distances: None,
)


def _select_positions(values: Tensor, indices: Tensor) -> Tensor:
    selected = values.flatten(0, 1).index_select(0, indices.to(values.device).flatten())
    return selected.unflatten(0, indices.shape)
