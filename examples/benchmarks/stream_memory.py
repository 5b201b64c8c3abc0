"""The memory that the curriculum holds over a long stream, with simulated measurements and no model."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np

from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.sampling.stream_curriculum import StreamCurriculum
from hf_dihcl.scores.hardness import HardnessSettings
from hf_dihcl.scores.measurements import pack_measurements
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.trainers.stream_identities import StreamIdentities

from .harness import ResultStore

BATCH_SIZE, WINDOW_STEPS = 4096, 4


def get_resident_bytes() -> int:
    """Linux only."""
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])


def measure_stream(row_count: int, has_ids: bool) -> dict:
    """Return the growth of the resident memory from the first tenth of the stream to its end."""
    window_size, rng = BATCH_SIZE * WINDOW_STEPS, np.random.default_rng(0)
    window_count = row_count // window_size
    curriculum = StreamCurriculum(RunScores(0, HardnessSettings()), window_count * WINDOW_STEPS)
    curriculum.has_ids, identities = has_ids, StreamIdentities("id", None)
    curriculum.sampling.epoch_step_count = curriculum.state.max_steps
    curriculum.start_epoch()
    start_time = time.process_time()
    for window in range(window_count):
        if window == window_count // 10:
            initial_bytes = get_resident_bytes()
        indices = np.arange(window_size)
        if has_ids:
            indices, _ = identities.find_indices(
                [{"id": x, "label": 0} for x in rng.integers(2**63, size=window_size).tolist()]
            )
        curriculum.start_window(EpochOrder.from_indices(indices, BATCH_SIZE, 1, 1))
        while not curriculum.needs_window:
            for batch in curriculum.get_step(curriculum.step_index).batches:
                curriculum.record_visits(batch.indices, pack_measurements(rng.random(len(batch.indices))))
            curriculum.complete_step(0.1)
        curriculum.update_scores()
    growth, seconds = get_resident_bytes() - initial_bytes, time.process_time() - start_time
    return {
        "growth_mb": round(growth / 1e6, 1),
        "bytes_per_row": round(growth / (0.9 * row_count), 2),
        "cpu_seconds": round(seconds, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row_count", type=int, default=100_000_000)
    parser.add_argument("--has_ids", action="store_true")
    key = vars(parser.parse_args())
    print(ResultStore("stream_memory").get_or_measure(partial(measure_stream, **key), **key))


if __name__ == "__main__":
    main()
