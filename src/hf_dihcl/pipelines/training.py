"""Train, evaluate, save and push."""

from collections.abc import Mapping
from typing import Any

from transformers import Trainer, TrainerCallback

from hf_dihcl.data.source_record import save_source_record
from hf_dihcl.pipelines.job import Job


def run_trainer(
    trainer: Trainer,
    card_kwargs: Mapping[str, Any],
    eval_datasets: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> dict[str, float]:
    """Train and evaluate as `do_train` and `do_eval` select (both, if neither is set), then write the model card.

    Args:
        trainer: The trainer to run.
        card_kwargs: Arguments of `create_model_card`, or of `push_to_hub` under `args.push_to_hub`.
        eval_datasets: What to evaluate at the end, by the prefix of its metrics. Unset: the trainer's `eval_dataset`.
        quiet: Whether to only save the metrics, instead of printing them too.

    Returns:
        The training and evaluation metrics.
    """
    args, metrics = trainer.args, {}

    def record_metrics(prefix: str, values: dict[str, float]) -> None:
        metrics.update(values)
        trainer.save_metrics(prefix, values)
        if not quiet:
            trainer.log_metrics(prefix, values)

    if will_train(args):
        record_metrics("train", trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).metrics)
        trainer.save_model()
        trainer.save_state()
    if eval_datasets is None:
        eval_datasets = {} if trainer.eval_dataset is None else {"eval": None}
    for prefix, dataset in eval_datasets.items() if args.do_eval or not args.do_train else ():
        record_metrics(prefix, trainer.evaluate(dataset, metric_key_prefix=prefix))
    if args.push_to_hub:
        trainer.push_to_hub(**card_kwargs)
    else:
        trainer.create_model_card(**card_kwargs)
    return metrics


def will_train(args: Any) -> bool:
    """Return whether `run_trainer` trains. `TrainingArguments` sets `do_eval` itself if `eval_strategy` is set."""
    return args.do_train or not args.do_eval or args.eval_strategy != "no"


class _SourceRecordCallback(TrainerCallback):
    """Saves the record once a checkpoint to resume from has been accepted, so a refused run replaces nothing."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def on_train_begin(self, args: Any, *_: Any, **kwargs: Any) -> None:
        if args.should_save:
            save_source_record(self.job.data.build_source_record(), args.output_dir)


def run_job(job: Job, trainer: Trainer, quiet: bool = False) -> dict[str, float]:
    """Run the `trainer` of `job` as `run_trainer` does, and record where its training rows came from."""
    trainer.add_callback(_SourceRecordCallback(job))
    return run_trainer(trainer, job.get_card_kwargs(), job.get_evaluation_datasets(), quiet)
