import numpy as np

from hf_dihcl.sampling.cost_model import CostModel, split_by_length

LENGTHS = np.array([5, 100, 6, 98, 4, 40])


def list_group_lengths(*args):
    return [LENGTHS[positions].tolist() for positions in split_by_length(LENGTHS, *args)]


def test_rows_are_split_only_where_the_saved_tokens_exceed_the_cost_of_a_pass():
    assert list_group_lengths(300) == [[100, 98, 40, 6, 5, 4]]
    assert list_group_lengths(100) == [[100, 98, 40], [6, 5, 4]]
    assert list_group_lengths(100, 1) == [[100, 98, 40, 6, 5, 4]]


def test_no_group_has_a_single_row():
    assert [group.tolist() for group in split_by_length(np.array([90, 5, 5, 5, 1]), 0)] == [[0, 1], [2, 3, 4]]


def test_small_encoder_fills_a_cpu_but_not_an_accelerator():
    batch_flops = 6 * 10**7 * 32 * 30
    assert CostModel.for_model("cpu", 85, 23 * 10**6).get_efficient_batch_size(batch_flops / 32) < 16
    assert CostModel.for_model("cuda", 85, 23 * 10**6).get_efficient_batch_size(batch_flops / 32) > 32
