"""Runs of a simulated classifier, whose wrong labels are known, without a `Trainer`."""

from dataclasses import replace

import numpy as np

from hf_dihcl.checkpoint.fingerprint import Fingerprint, compute_fingerprint
from hf_dihcl.checkpoint.row_digests import RowDigests
from hf_dihcl.checkpoint.storage import RunState, save_state
from hf_dihcl.checkpoint.table import SourceRows
from hf_dihcl.sampling.curriculum import Progress
from hf_dihcl.scores.hardness import HardnessSettings
from hf_dihcl.scores.measurements import pack_measurements
from hf_dihcl.scores.run_scores import RunScores

CLASS_NAMES = ["billing", "delivery", "refund"]
RUN_ID = "simulated"


def measure_logits(logits, labels):
    rows = np.arange(len(labels))
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    given, others = log_probs[rows, labels], np.where(np.arange(logits.shape[1]) == labels[:, None], -np.inf, log_probs)
    return pack_measurements(
        -given,
        label=labels,
        probability=np.exp(given),
        confidence=np.exp(log_probs.max(1)),
        label_error=others.max(1) - given,
        top_other_class=others.argmax(1),
        accuracy=given >= others.max(1),
        label_rank=(others > given[:, None]).sum(1),
    )


def simulate_scores(labels, epoch_logits, visit_probabilities=1.0, seed=0):
    """Visit each row with its probability in each epoch. `epoch_logits` has an array of all rows' logits for each."""
    rng, scores = np.random.default_rng(seed), RunScores(len(labels), HardnessSettings())
    probabilities = np.broadcast_to(visit_probabilities, len(labels))
    scores.advance_epoch()
    for logits in epoch_logits:
        indices = np.flatnonzero(rng.random(len(labels)) < probabilities)
        scores.add_step(0.1, 1.0)
        scores.add_visits(indices, measure_logits(logits[indices], labels[indices]), 1 / probabilities[indices])
        scores.advance_epoch()
    return scores


def build_labels(row_count):
    """Return true labels of three classes, and given ones in which every tenth row, from row 3 on, has the next."""
    true_labels = np.arange(row_count) % 3
    return true_labels, (true_labels + (np.arange(row_count) % 10 == 3)) % 3


def save_simulated_run(directory, true_labels, labels, dataset=None, row_ids=None, class_names=CLASS_NAMES):
    """Store a run whose model is sure of every true class. Without a `dataset`, it trained on a stream."""
    logits = 6.0 * np.eye(3)[true_labels]
    scores = simulate_scores(np.asarray(labels), [logits, logits])
    # The estimate is a row short on purpose. The bound makes the flags exactly the wrong labels.
    scores.tracker.state = replace(scores.tracker.state, noise_rate_bound=0.15)
    visits = [max(len(labels), 1)] * 2
    fingerprint = Fingerprint(None, {}) if dataset is None else compute_fingerprint(dataset)
    state = RunState("DIHCLTrainer", 2, 1, {"train_dataset": fingerprint}, run_id=RUN_ID)
    state.encode_state_dict(
        {
            "scores": scores.state_dict(),
            "source": SourceRows(row_ids=row_ids, row_digests=RowDigests.from_dataset(dataset)).state_dict(),
            "progress": vars(Progress(0, 2, [1, 1], visits, 2, plain_visits=2 * sum(visits))),
            **{"class_names": class_names, "selection_name": "importance", "note": ""},
        }
    )
    save_state(state, directory)
    return directory


def build_decisions(*decisions, **overrides):
    """Return the content of a decisions file. Each decision is an index, an action, and for `relabel` a class."""
    entries = [dict(zip(("index", "action", "label"), decision, strict=False)) for decision in decisions]
    return {"format": 1, "run_id": RUN_ID, "decisions": entries, **overrides}
