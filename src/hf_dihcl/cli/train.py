"""The `hf-dihcl train` command."""

import argparse
import math
from pathlib import Path
from typing import Any

lazy from accelerate.utils import gather_object

from hf_dihcl.cli.job_flags import add_job_arguments, build_flag_parser, get_job_flags, read_job_data
lazy from hf_dihcl.checkpoint.marks import REPORT_FILE
lazy from hf_dihcl.cli.terminal import configure_terminal, describe_training, print_lines, show_only_progress
lazy from hf_dihcl.pipelines.defaults import get_task_defaults
lazy from hf_dihcl.pipelines.preparation import prepare_job
lazy from hf_dihcl.pipelines.run_directory import compute_setting_digests, has_run_to_resume, save_setting_digests
lazy from hf_dihcl.pipelines.training import run_job, will_train
lazy from hf_dihcl.scores.label_issues import find_label_issues

SUMMARY = "Train a model on your data, or on a mixture: NAME=DATA NAME=DATA. Run the same command again to resume."
PARSES_OWN_FLAGS = True
CHECKPOINT_INTERVAL = 0.1  # of the run's steps
TIMING_SUFFIXES = ("runtime", "per_second", "time")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_job_arguments(parser, {"required": True, "help": "Receives the model and the report."})
    parser.add_argument("--push_to_hub", action="store_true", help="Upload the model, but no data or scores.")


def run_command(args: argparse.Namespace) -> None:
    """Train, evaluate and save the model that `args` describes, and write the report."""
    flags = get_job_flags(args)
    data = read_job_data(flags)
    # Imported now, so that a missing extra is reported before the training instead of after it.
    from hf_dihcl.report import build_report

    with configure_terminal():
        parser = build_flag_parser("hf-dihcl train", flags)
        defaults = get_task_defaults(data, parser.flags) | get_checkpoint_defaults(parser.flags)
        data_args, model_args, training_args, *configs = parser.parse_dataclasses(defaults)
        if not will_train(training_args):
            raise ValueError("--do_eval without --do_train would train nothing. Remove it.")
        job, directory = prepare_job(data, data_args, model_args, training_args), Path(training_args.output_dir)
        is_main_process = training_args.process_index == 0
        lines = data.summarize() + describe_training(model_args.model_name_or_path, training_args)
        digests = compute_setting_digests(vars(parser.flags))
        if not training_args.resume_from_checkpoint and agree_on_resuming(directory, digests, data):
            training_args.resume_from_checkpoint = True
            lines.append(("Resuming", f"from the last checkpoint in {directory}"))
        if is_main_process:
            print_lines(lines)
        trainer = show_only_progress(job.build_trainer(training_args, *configs))
        if training_args.should_save:
            save_setting_digests(directory, digests)
        metrics = run_job(job, trainer, quiet=True)
        if is_main_process:
            is_language_model = "label" not in data.columns
            lines = [*describe_metrics(metrics, is_language_model), ("Work saved", describe_savings(metrics))]
            lines += [("Mixture", describe_mixture(trainer))] if data.task_names else []
            lines += [("Suspects", describe_suspects(trainer)), ("Saved to", str(directory))]
            print_lines(lines)
            print_lines([("Report", str(build_report(directory).save(directory / REPORT_FILE)))])


def agree_on_resuming(directory: Path, digests: dict[str, str], data: Any) -> bool:
    """Return whether any node has a checkpoint of this run. If one has another run, all raise `ValueError`."""
    result: bool | str
    try:
        result = has_run_to_resume(directory, digests, data.build_source_record())
    except ValueError as error:
        result = str(error)
    results = gather_object([result])
    if messages := [each for each in results if isinstance(each, str)]:
        raise ValueError(messages[0])
    return any(results)


def get_checkpoint_defaults(flags: argparse.Namespace) -> dict[str, Any]:
    """Return defaults that keep a recent checkpoint on all nodes, at each evaluation if the run evaluates."""
    interval = flags.eval_steps or CHECKPOINT_INTERVAL
    strategy = "epoch" if flags.eval_strategy == "epoch" else "steps"
    intervals = {"save_steps": interval, "eval_steps": interval, "logging_steps": CHECKPOINT_INTERVAL / 5}
    return {"save_strategy": strategy, "save_total_limit": 1 + flags.save_on_each_node, **intervals}


def describe_metrics(metrics: dict[str, float], is_language_model: bool) -> list[tuple[str, str]]:
    """Return one line for each split that was evaluated."""
    lines = []
    for heading, prefix in (("Validation", "eval_"), ("Test", "test_")):
        names = [name for name in metrics if name.startswith(prefix) and not name.endswith(TIMING_SUFFIXES)]
        if values := {name.removeprefix(prefix): metrics[name] for name in names}:
            if is_language_model:
                values["perplexity"] = math.exp(min(values["loss"], 700))
            lines.append((heading, ", ".join(f"{name} {value:.4g}" for name, value in values.items())))
    if visit_count := metrics.get("dihcl/non_finite_visits"):
        lines.append(("Warning", f"the loss was not finite in {visit_count:,} visits. Lower --learning_rate."))
    return lines


def describe_savings(metrics: dict[str, float]) -> str:
    """Return the shares of `Trainer`'s work that the run skipped."""
    text = f"{max(metrics['dihcl/visits_saved'], 0) / metrics['dihcl/plain_visits']:.0%} of Trainer's row visits"
    if "dihcl/scoring_visits" in metrics:
        text += f" ({1 - metrics['dihcl/cost']:.0%} after the passes that scored rows)"
    padding_share = metrics.get("dihcl/trimmed_padding_share", 0)
    return text + (f", and removing padding made batches {padding_share:.0%} smaller" if padding_share >= 0.005 else "")


def describe_mixture(trainer: Any) -> str:
    """Return each source's mean share of the rows."""
    return ", ".join(f"{name} {share:.0%}" for name, share in trainer.task_scheduler.get_mean_policy().items())


def describe_suspects(trainer: Any) -> str:
    """Return how many training rows look mislabelled."""
    scores = trainer._get_updated_run().build_summary().scores
    if scores.state.is_diverged or (suspect_count := find_label_issues(scores.tracker.state).suspect_count) is None:
        return "this run cannot tell which labels are wrong. The report lists the hardest rows."
    return f"{suspect_count:,} of {scores.row_count:,} rows look mislabelled"
