"""Score and flag rows for label errors, from the measurements of training."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
lazy import pyarrow as pa

from hf_dihcl.scores.dispute_curve import MIN_ROW_COUNT, DisputeCurve
from hf_dihcl.scores.hardness import HardnessState

# The rates of pairs of classes are counted among rows that are more confident than this quantile of all rows.
ANCHOR_QUANTILE = 0.6
# Those counts include some of the model's own errors, which this exponent discounts.
PAIR_RATE_EXPONENT = 0.75
# The model has learnt a class if it accepts this fraction of the class's labels.
MIN_ACCEPTED_FRACTION = 0.25
# A class loses at most this fraction of its rows, or this multiple of the whole dataset's fraction if that is more.
MAX_CLASS_FRACTION, MAX_CLASS_RATE_MULTIPLE = 0.1, 5
# A loss is an outlier if an exponential tail through the median and the upper quartile makes it less probable.
OUTLIER_PROBABILITY = 1e-4
MIN_PROBABILITY = 1e-3  # float16 resolves no smaller difference from 1


class IssueType(IntEnum):
    """What looks wrong with a row. Where several apply, the largest is reported."""

    NONE = 0
    AMBIGUOUS = 1  # the model disputes the label, but not clearly
    OUTLIER = 2  # the row fits no class, or its loss is extreme
    DUPLICATE = 3  # another row has the same input
    LABEL = 4  # the label is probably wrong


ISSUE_NAMES = ["", *(issue_type.name.lower() for issue_type in IssueType if issue_type)]


@dataclass(frozen=True)
class LabelIssues:
    """The verdict on a run's rows.

    Attributes:
        scores: Higher is more suspect, with NaN for a row without a label or a visit. Shape `(row_count,)`.
        issue_types: Values of `IssueType` other than `DUPLICATE`, which needs the rows. Shape `(row_count,)`.
        abstention_reason: Why no row could be flagged `LABEL`, as a clause. Empty if rows could be.
    """

    scores: np.ndarray
    issue_types: np.ndarray
    abstention_reason: str = ""

    @property
    def suspect_count(self) -> int | None:
        """The number of rows that are flagged `label`, or None if the run cannot tell."""
        return None if self.abstention_reason else int((self.issue_types == IssueType.LABEL).sum())


def find_label_issues(state: HardnessState) -> LabelIssues:
    """Score every row, estimate the number of wrong labels, and flag that many of the most suspect disputed rows."""
    has_classes = (state.label >= 0).any()
    scores, issue_types = state.mean_label_error.copy(), np.zeros(len(state.label), np.int8)
    if has_classes:
        scores += _compute_log_size_ratios(state)
    else:
        issue_types[_find_loss_outliers(state)] = IssueType.OUTLIER
    indices = np.flatnonzero(np.isfinite(state.confidence) & np.isfinite(scores))
    if not len(indices):
        has_visits = np.isfinite(scores).any()
        reason = "the run recorded no probabilities of labels" if has_visits else "the run has no scores for its rows"
        return LabelIssues(scores, issue_types, reason)

    # A row with several targets belongs to the class of its worst.
    labels = (state.label if has_classes else state.top_other_class)[indices].astype(np.int64).clip(min=0)
    if has_classes:
        given, other = (values[indices].astype(np.float32) for values in (state.confidence, state.other_probability))
        scores[indices] += _compute_transition_terms(labels, state.top_other_class[indices], given, other)
    else:  # a row's worst target is judged against all of its alternatives
        given = np.exp(-scores[indices])
        other = 1 - given
    confidence, is_disputed = np.maximum(given, other), other > given
    curve = DisputeCurve.from_rows(confidence, is_disputed)
    if curve.is_too_weak and not state.noise_rate_bound:
        is_small = len(indices) < MIN_ROW_COUNT
        reason = "there are too few rows" if is_small else "the model is too weak to tell them from its own errors"
        return LabelIssues(scores, issue_types, reason)

    issue_types[indices] = np.maximum(issue_types[indices], is_disputed * IssueType.AMBIGUOUS)
    if has_classes:
        issue_types[indices[given + other < np.median(given + other) / 2]] = IssueType.OUTLIER
    # The model cannot judge the labels of a class that it has not learnt.
    is_learnt = (np.bincount(labels, ~is_disputed) >= MIN_ACCEPTED_FRACTION * np.bincount(labels))[labels]
    curve = DisputeCurve.from_rows(confidence[is_learnt], is_disputed[is_learnt])
    # The means understate the noise if wrong labels were memorised, and the bound comes from before that.
    noise_rate = max(0 if curve.is_too_weak else curve.estimate_noise_rate(), state.noise_rate_bound)
    # A wrong target outranks the worst of a correct row, so such rows gather in the confident half of the curve.
    noise_rate /= 1 if has_classes else 2
    is_candidate = is_learnt & (state.mean_label_error[indices] > (0 if has_classes else math.log(2)))
    flagged = _select_suspects(np.where(is_candidate, scores[indices], np.nan), labels, noise_rate, curve.row_count)
    issue_types[indices[flagged]] = IssueType.LABEL
    return LabelIssues(scores, issue_types)


def _compute_log_size_ratios(state: HardnessState) -> np.ndarray:
    """Return what turns each negative margin into that under equal priors, so that rarity is not suspect."""
    has_class = state.label >= 0
    class_sizes = np.bincount(state.label[has_class], minlength=int(state.top_other_class.max()) + 1)
    log_sizes = np.log1p(class_sizes, dtype=np.float32)
    return has_class * (log_sizes[state.label] - log_sizes[state.top_other_class])


def _compute_transition_terms(
    labels: np.ndarray, other_classes: np.ndarray, given: np.ndarray, other: np.ndarray
) -> np.ndarray:
    """Return what turns each negative margin into the log odds that the label is wrong, up to a constant.

    By Bayes' rule the odds sum, over all other classes, the class's probability times the rate at which its rows get
    this label, divided by the label's probability. The top other class has its pair's rate, and the rest the mean.
    """
    other_classes = other_classes.astype(np.int64).clip(min=0)
    class_count = int(max(labels.max(), other_classes.max(), 1)) + 1
    predictions, confidence = np.where(other > given, other_classes, labels), np.maximum(given, other)
    # As in confident learning, a row is taken to be of the predicted class if it is as confident as that class's own.
    thresholds = np.bincount(labels, given, class_count) / np.bincount(labels, minlength=class_count).clip(min=1)
    is_anchor = confidence >= np.maximum(thresholds[predictions], np.quantile(given, ANCHOR_QUANTILE))
    anchor_counts = np.bincount(predictions[is_anchor], minlength=class_count)
    encoded = pa.array(labels * class_count + other_classes).dictionary_encode()  # np.unique would sort every row
    pairs, pair_indices = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
    observed = np.bincount(pair_indices, is_anchor & (other > given))

    # Each pair's count is shrunk to its expectation under uniform noise, by a gamma prior that is fitted to all pairs.
    expected_by_class = (observed.sum() + 0.5) * anchor_counts / (anchor_counts.sum() * (class_count - 1))
    expected = expected_by_class[pairs % class_count]
    squared_expected = (class_count - 1) * np.square(expected_by_class).sum()
    dispersion = max((observed * (observed - 1 - 2 * expected)).sum() / squared_expected + 1, 0)
    relative_rates = (1 + dispersion * observed) / (1 + dispersion * expected)
    rest = np.maximum(1 - given - other, MIN_PROBABILITY) / np.maximum(other, MIN_PROBABILITY)
    return np.log(relative_rates[pair_indices] ** PAIR_RATE_EXPONENT + rest)


def _select_suspects(scores: np.ndarray, labels: np.ndarray, noise_rate: float, row_count: int) -> np.ndarray:
    """Return the indices of the `noise_rate * row_count` largest finite `scores`, less any beyond a class's limit."""
    indices = np.flatnonzero(np.isfinite(scores))
    indices = indices[np.argsort(-scores[indices], kind="stable")[: int(noise_rate * row_count)]]
    indices = indices[np.argsort(labels[indices], kind="stable")]
    ranks = np.arange(1, len(indices) + 1) - np.searchsorted(labels[indices], labels[indices])
    limits = max(MAX_CLASS_FRACTION, MAX_CLASS_RATE_MULTIPLE * noise_rate) * np.bincount(labels)
    return indices[ranks <= limits[labels[indices]]]


def _find_loss_outliers(state: HardnessState) -> np.ndarray:
    """Return the indices of rows with an extreme loss. A visit early in the run says more about the model."""
    indices = np.flatnonzero((state.last_visit_time >= state.time / 2) & np.isfinite(state.last_loss))
    if len(indices) < MIN_ROW_COUNT:
        return indices[:0]
    losses = state.last_loss[indices].clip(min=0)
    errors = np.where(np.isnan(state.confidence[indices]), np.sqrt(losses), losses)  # a squared error's root
    median, upper_quartile = np.quantile(errors, [0.5, 0.75])
    return indices[errors > median + (upper_quartile - median) * math.log2(0.5 / OUTLIER_PROBABILITY)]
