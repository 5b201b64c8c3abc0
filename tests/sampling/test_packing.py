"""Packed rows hold every token once, and waste few positions."""

import numpy as np
import pytest

from hf_dihcl.sampling.packing import find_cheapest_packing, pack_sequences


def draw_spans(rng, sequence_count, width):
    lengths = rng.integers(1, width + 1, sequence_count)
    starts = rng.integers(0, width - lengths + 1)
    return np.stack([starts, starts + lengths], 1)


def test_best_fit_fills_rows_exactly():
    packing = pack_sequences(np.array([[0, 2], [0, 6], [0, 3], [0, 5]]), 8)
    assert packing.row_count == 2 and packing.offsets.tolist() == [6, 0, 13, 8]


@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_is_contiguous_within_one_row(seed):
    rng = np.random.default_rng(seed)
    width, max_width, width_multiple = rng.integers(1, 60), rng.integers(0, 100), int(rng.choice([1, 8]))
    spans = draw_spans(rng, rng.integers(1, 40), width)
    packing = find_cheapest_packing(spans, max_width, width_multiple)
    sources, sequences, targets = packing.build_indices(width)
    width_limit = max(max_width, np.diff(spans).max())
    assert packing.width == width_limit or (packing.width < width_limit and packing.width % width_multiple == 0)
    for index, (start, stop) in enumerate(spans):
        rows, columns = np.nonzero(sequences == index)
        assert len(set(rows)) == 1 and columns.tolist() == list(range(columns[0], columns[0] + stop - start))
        assert sources[rows, columns].tolist() == list(range(index * width + start, index * width + stop))
        assert (
            sources.ravel()[targets[index]].tolist()
            == (index * width + np.arange(width).clip(start, stop - 1)).tolist()
        )


def test_short_texts_are_packed_with_little_waste():
    lengths = np.random.default_rng(0).lognormal(2.6, 0.5, (100, 32)).astype(int) + 2
    sizes = [find_cheapest_packing(np.stack([0 * x, x], 1), 512, 1).size for x in lengths]
    assert sum(sizes) < 1.08 * lengths.sum()
