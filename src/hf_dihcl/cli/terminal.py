"""What `train` and `compare` show while they run."""

import io
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from typing import Any

import torch
import transformers
from transformers import PrinterCallback, ProgressCallback, Trainer


class LossProgressCallback(ProgressCallback):
    """Shows the latest losses beside the progress bar, instead of printing every log."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        losses = {name: f"{value:.4g}" for name, value in logs.items() if name in ("loss", "eval_loss")}
        if losses and self.training_bar is not None:
            self.training_bar.set_postfix(losses, refresh=False)


def show_only_progress(trainer: Trainer) -> Trainer:
    """Return `trainer`, with a progress bar as its only output."""
    trainer.pop_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(LossProgressCallback)
    return trainer


def discard_output[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, without what is printed while each is computed. Progress bars use stderr, and remain."""
    while True:
        with redirect_stdout(io.StringIO()):
            next_items = list(islice(items, 1))
        if not next_items:
            return
        yield next_items[0]


@contextmanager
def configure_terminal() -> Iterator[None]:
    """Hide the libraries' routine messages, and turn a lack of memory into an error of one line."""

    def is_not_summary(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("DIHCL: Skipped")  # the commands print their own

    logger, verbosity = logging.getLogger("hf_dihcl"), transformers.logging.get_verbosity()
    logger.addFilter(is_not_summary)
    transformers.logging.set_verbosity_error()
    previous_hook = transformers.logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"leave": False, "delay": 1})
    )
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ValueError("The device is out of memory. Lower --per_device_train_batch_size.") from error
    finally:
        transformers.logging.set_tqdm_hook(previous_hook)
        transformers.logging.set_verbosity(verbosity)
        logger.removeFilter(is_not_summary)


def print_lines(lines: Iterable[tuple[str, str]]) -> None:
    """Print pairs of a heading and a line. Characters that the terminal cannot encode are escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(f"{heading:<12}{line}" for heading, line in lines)
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def describe_training(model_name: str, args: Any) -> list[tuple[str, str]]:
    """Return the lines about the model and its hyperparameters."""
    length = f"{args.max_steps:,} steps" if args.max_steps > 0 else f"{args.num_train_epochs:g} epochs"
    settings = f"{length}, batch size {args.per_device_train_batch_size}, learning rate {args.learning_rate:g}"
    return [("Model", model_name), ("Training", f"{settings}, on {args.device.type}")]
