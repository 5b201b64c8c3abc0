"""The CPU time and added peak memory of the public functions and commands, at sizes ten times apart. Linux only."""

import argparse
import io
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
import transformers
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

import hf_dihcl
from hf_dihcl.cli.main import main as run_command
from hf_dihcl.report import build_report

from .harness import Perceptron, ResultStore, freeze_imported_objects

START_UP_STATEMENTS = {
    "import hf_dihcl": "import hf_dihcl",
    "hf-dihcl train --help": "from hf_dihcl.cli.main import main; main(['train', '--help'])",
    "from transformers import Trainer": "from transformers import Trainer",
    "from hf_dihcl import DIHCLTrainer": "from hf_dihcl import DIHCLTrainer",
}


def read_status_megabytes(name: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) // 1024


def measure_call(function) -> list[float]:
    """Return the CPU seconds, and the MB by which the peak of the resident memory exceeds its start."""
    Path("/proc/self/clear_refs").write_text("5")
    start_megabytes, start_time = read_status_megabytes("VmRSS"), time.process_time()
    with redirect_stdout(io.StringIO()):
        function()
    return [round(time.process_time() - start_time, 2), read_status_megabytes("VmHWM") - start_megabytes]


class OneStepEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = True


def simulate_epoch(trainer, labels: np.ndarray) -> None:
    """Give every row scores, one in 50 those of a wrong label, without the time that training on them would take."""
    rng, curriculum = np.random.default_rng(0), trainer._get_run().curriculum
    state, curriculum.state.plain_visits = curriculum.scores.tracker.state, len(labels)
    is_wrong = rng.random(len(labels)) < 0.02
    state.dih[:] = state.last_loss[:] = rng.random(len(labels)) / 10 + is_wrong
    state.visits[:], state.label[:], state.top_other_class[:], state.last_accuracy[:] = (
        2,
        labels,
        (labels + 1) % 10,
        ~is_wrong,
    )
    state.mean_label_error[:] = rng.normal(-4, 1, len(labels)) * (1 - 2 * is_wrong)
    state.confidence[:], state.other_probability[:] = np.where(is_wrong, [[0.05], [0.9]], [[0.9], [0.05]])
    trainer.save_model()


def measure_size(row_count: int) -> dict:
    rng = np.random.default_rng(0)
    labels, features = rng.integers(10, size=row_count), pa.array(rng.random(2 * row_count, np.float32))
    rows = datasets.Dataset(
        pa.table({"pixel_values": pa.FixedSizeListArray.from_arrays(features, 2), "labels": labels}), fingerprint="rows"
    )
    with tempfile.TemporaryDirectory() as directory:
        run, data = f"{directory}/run", f"{directory}/rows.parquet"
        rows.to_parquet(data)

        def build_trainer(trainer_class, dataset, epoch_count=1, **kwargs):
            args = TrainingArguments(
                run, num_train_epochs=epoch_count, save_strategy="no", disable_tqdm=True, use_cpu=True
            )
            trainer = trainer_class(
                Perceptron(torch.nn.Linear(2, 10)), args, train_dataset=dataset, callbacks=[OneStepEpochs()], **kwargs
            )
            trainer.remove_callback(PrinterCallback)
            return trainer

        tasks = {name: rows.shard(2, index) for index, name in enumerate("ab")}
        trainer = build_trainer(hf_dihcl.DIHCLTrainer, rows)
        calls = {
            "SyllabusTrainer: one step": build_trainer(hf_dihcl.SyllabusTrainer, tasks).train,
            "Trainer: one step": build_trainer(transformers.Trainer, rows).train,
            "DIHCLTrainer: one step in each of five epochs": build_trainer(hf_dihcl.DIHCLTrainer, rows, 5).train,
            "DIHCLTrainer: one step": trainer.train,
            "": partial(simulate_epoch, trainer, labels),
            "hardness_table": trainer.hardness_table,
            "load_hardness_table": partial(hf_dihcl.load_hardness_table, run),
            "build_report": partial(build_report, run, rows),
            "clean_dataset": partial(hf_dihcl.clean_dataset, rows, run),
            **{
                f"hf-dihcl {name}": partial(
                    run_command, [name, run, "--dataset", data, "--output", f"{directory}/{name}.parquet"]
                )
                for name in ("export", "clean")
                if row_count <= 10**6
            },
        }
        results = {name: measure_call(function) for name, function in calls.items()}
    return {"calls": {name: result for name, result in results.items() if name}}


def measure_start_up() -> dict:
    def measure_statement(statement: str) -> float:
        start_time = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-c", statement], check=True, capture_output=True)
        return round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_time, 2)

    return {"calls": {name: min(map(measure_statement, [x] * 2)) for name, x in START_UP_STATEMENTS.items()}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--row_counts", type=int, nargs="+", default=[0, 10**4, 10**6, 10**7], help="0 times the imports."
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    measure_size(1000)  # loads everything that is imported lazily
    freeze_imported_objects()
    for row_count in args.row_counts:
        measure = partial(measure_size, row_count) if row_count else measure_start_up
        print(ResultStore("breadth").get_or_measure(measure, row_count=row_count))


if __name__ == "__main__":
    main()
