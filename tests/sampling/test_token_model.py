import numpy as np
import pytest

from hf_dihcl.sampling.token_model import BUCKET_COUNT, MAX_CLASS_COUNT, TokenModel, TokenRows


@pytest.mark.parametrize("seed", range(5))
def test_scores_are_those_of_dense_softmax_regression_with_adagrad(seed):
    rng, model, weights, sums = np.random.default_rng(seed), TokenModel(), np.zeros((30, 5)), np.zeros((30, 1))
    for _ in range(4):
        lengths, labels = rng.integers(0, 9, 20), rng.permutation(20) % 5
        tokens, features = rng.integers(30, size=lengths.sum()), np.zeros((20, 30))
        features[np.repeat(np.arange(20), lengths), tokens] = 1
        features /= np.sqrt(features.sum(1, keepdims=True).clip(min=1))
        exponentials = np.exp(features @ weights)
        errors = exponentials / exponentials.sum(1, keepdims=True) - np.eye(5)[labels]
        actual = model.score_and_train(TokenRows(tokens + BUCKET_COUNT, lengths, labels))
        assert actual == pytest.approx(np.linalg.norm(errors, axis=1), abs=1e-4)
        gradients = features.T @ errors
        sums += (gradients**2).sum(1, keepdims=True)
        weights -= 2 * gradients / np.sqrt(sums + 0.01)


@pytest.mark.parametrize("label", [-100, MAX_CLASS_COUNT])
def test_labels_out_of_range_have_no_scores(label):
    assert TokenModel().score_and_train(TokenRows(np.array([1]), np.array([1]), np.array([label]))) is None
