"""The `hf-dihcl compare` command."""

import argparse
import copy
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hf_dihcl.cli.job_flags import add_job_arguments, build_flag_parser, get_job_flags, read_job_data
lazy from hf_dihcl.cli.terminal import configure_terminal, describe_training, discard_output, print_lines
lazy from hf_dihcl.pipelines.comparison import Contender, RunResult, compare_trainers, format_verdict
lazy from hf_dihcl.pipelines.defaults import get_task_defaults
lazy from hf_dihcl.pipelines.metrics import METRICS
lazy from hf_dihcl.pipelines.preparation import prepare_job

SUMMARY = "Time Trainer, DIHCLTrainer and an equally short Trainer on your data."
PARSES_OWN_FLAGS = True
PLOT_FILE, RESULTS_FILE = "comparison.png", "comparison.json"
FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_job_arguments(parser, {"default": "comparison", "help": "Receives the plot. Default: comparison."})
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="The number of paired seeds. Default: 3.")


def run_command(args: argparse.Namespace) -> None:
    """Run the comparison that `args` describes, print its table and verdict, and save its plot and results."""
    if args.seeds < 1:
        raise ValueError(f"--seeds must be positive, not {args.seeds}.")
    seeds_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    seeds_parser.add_argument("--seeds")
    flags = seeds_parser.parse_known_args(get_job_flags(args))[1]
    if "--sources" in flags:
        raise ValueError("compare takes one DATA, because plain Trainer cannot mix sources.")
    data = read_job_data(flags)
    # Imported now, so that a missing extra is reported before the runs instead of after them.
    from hf_dihcl.cli.comparison_views import format_table, plot_comparison

    with configure_terminal(), tempfile.TemporaryDirectory() as run_directory:
        # The runs are only measured, so they save and upload nothing.
        flags += ["--output_dir", run_directory, "--save_strategy", "no", "--push_to_hub", "false"]
        parser = build_flag_parser("hf-dihcl compare", flags)
        defaults = get_task_defaults(data, parser.flags)
        data_args, model_args, training_args, config = parser.parse_dataclasses(defaults)
        if training_args.world_size > 1:
            raise ValueError(f"compare times one process, but it was launched with {training_args.world_size}.")
        data.splits.pop("test", None)
        job = prepare_job(data, data_args, model_args, training_args, needs_validation=True)
        print_lines(data.summarize() + describe_training(model_args.model_name_or_path, training_args))
        (directory := Path(args.output_dir)).mkdir(parents=True, exist_ok=True)

        def build_trainer(seed: int) -> Any:
            (seed_args := copy.copy(training_args)).seed = seed
            return job.build_trainer(seed_args, None)

        seeds, metric_name = range(training_args.seed, training_args.seed + args.seeds), METRICS[data.task][1]
        results: dict[Contender, list[RunResult]] = {contender: [] for contender in Contender}
        for contender, seed, result in discard_output(compare_trainers(build_trainer, seeds, config)):
            results[contender].append(result)
            metric = result.eval_metrics[metric_name]
            print_lines([(f"Seed {seed}", f"{contender}: {result.seconds:.1f} s, {metric_name} {metric:.4g}")])
    content = {"format": FORMAT, "seeds": list(seeds), "runs": results}
    (directory / RESULTS_FILE).write_text(json.dumps(content, default=asdict, indent=2), encoding="utf-8")
    plot_comparison(results, metric_name).savefig(directory / PLOT_FILE, dpi=150)
    print(f"\n{format_table(results, metric_name)}\n\n{format_verdict(results)}\n")
    print_lines([("Plot", str(directory / PLOT_FILE))])
