"""Place sequences one after another in fewer rows, so that few positions are padding."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

# At this width, attention is assumed to cost as much time and memory as the rest of a layer.
ATTENTION_WIDTH = 256
# The smallest widths that are tried, as multiples of the longest sequence. Wider rows are easier to fill.
WIDTH_FACTORS = (1, 1.5)


@dataclass(frozen=True)
class Packing:
    """A layout of the sequences of a padded batch in `row_count` rows of `width` positions.

    Attributes:
        spans: Each sequence's first and end column in the padded batch, of shape `(sequence_count, 2)`.
        offsets: Each sequence's first position in the flattened rows, of shape `(sequence_count,)`.
    """

    spans: np.ndarray
    offsets: np.ndarray
    row_count: int
    width: int

    @property
    def size(self) -> int:
        return self.row_count * self.width

    def build_indices(self, padded_width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the maps between the packed and the padded positions.

        Returns:
            The flat padded position of each packed one, and its sequence or -1, both of shape `(row_count, width)`.
            Then the flat packed position of each padded one, of shape `(sequence_count, padded_width)`. An unused
            position repeats the batch's first token, and padding repeats the nearest token of its sequence.
        """
        columns, (starts, stops) = np.arange(padded_width), self.spans.T[:, :, None]
        nearest_columns = columns.clip(starts, stops - 1)
        targets = self.offsets[:, None] + nearest_columns - starts
        is_token = nearest_columns == columns
        positions, sources, sequences = np.flatnonzero(is_token), *np.full((2, self.size), -1)
        sources[:] = positions[0]
        sources[targets[is_token]], sequences[targets[is_token]] = positions, positions // padded_width
        return sources.reshape(-1, self.width), sequences.reshape(-1, self.width), targets


def estimate_layer_cost(row_count: int, width: int) -> float:
    """Return the cost of a transformer layer on that shape, in positions without attention."""
    return row_count * width * (1 + width / ATTENTION_WIDTH)


def pack_sequences(spans: np.ndarray, width: int) -> Packing:
    """Pack the sequences by best fit, the longest first. None of `spans` may be longer than `width`."""
    lengths = (spans[:, 1] - spans[:, 0]).tolist()
    offsets, row_count = [0] * len(lengths), 0
    gaps: list[tuple[int, int]] = []  # the length and the offset of each row's free end, in ascending order
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        if (gap_index := bisect_left(gaps, (length, 0))) < len(gaps):
            gap_length, offsets[index] = gaps.pop(gap_index)
        else:
            gap_length, offsets[index], row_count = width, row_count * width, row_count + 1
        insort(gaps, (gap_length - length, offsets[index] + length))
    return Packing(spans, np.array(offsets), row_count, width)


def find_cheapest_packing(spans: np.ndarray, max_width: int, width_multiple: int) -> Packing:
    """Return a packing with a low `estimate_layer_cost`. It exceeds `max_width` only if a sequence does."""
    lengths = spans[:, 1] - spans[:, 0]
    longest, total = int(lengths.max()), int(lengths.sum())
    max_width = max(max_width, longest)

    def pack_into(row_count: int) -> Packing:
        width = max(-(-total // row_count), longest)
        while True:
            width = min(width + -width % width_multiple, max_width)
            if (packing := pack_sequences(spans, width)).row_count <= row_count or width == max_width:
                return packing
            width += 1 + width // 32

    row_counts = sorted({max(int(total / longest / factor), 1) for factor in WIDTH_FACTORS})
    return min(map(pack_into, row_counts), key=lambda each: estimate_layer_cost(each.row_count, each.width))
