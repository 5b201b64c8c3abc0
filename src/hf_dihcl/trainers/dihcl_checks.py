"""Refuse, before the first step, the set-ups that `DIHCLTrainer` does not support."""

from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch.utils.data import DataLoader

from hf_dihcl.checkpoint.fingerprint import is_stream


def check_setup(trainer: Any) -> None:
    """Raise `ValueError` if the dataset or the accelerator is unsupported."""
    dataset, accelerator = trainer.train_dataset, trainer.accelerator
    if dataset is not None and is_stream(dataset) and trainer.dihcl_config.uses_epoch_subsets:
        raise ValueError(
            f"train_dataset is a {type(dataset).__name__}, but selection={trainer.dihcl_config.selection_name!r} with "
            "epoch subsets revisits rows by index. Load the data without streaming=True, or use the default settings."
        )
    if isinstance(dataset, dict):
        raise ValueError(f"train_dataset must be one dataset. Pass one of {list(dataset)}, or use SyllabusTrainer.")
    if dataset is not None and not is_stream(dataset) and len(dataset) == 0:
        raise ValueError("train_dataset has no rows.")
    plugin, final_rate = trainer.args.deepspeed_plugin, trainer.dihcl_config.episode_final_learning_rate
    if final_rate is not None and plugin and "scheduler" in plugin.deepspeed_config:
        raise ValueError(
            f"episode_final_learning_rate={final_rate} asks for the cyclic cosine schedule, but DeepSpeed's config has "
            "a scheduler of its own. Remove one of them."
        )
    if accelerator.num_processes > 1 and not (accelerator.even_batches or trainer.args.dataloader_drop_last):
        raise ValueError("even_batches=False gives the processes epochs of different lengths. Set it to True.")


def check_dataloader(dataloader: Any, args: Any, dataset: Any) -> None:
    """Raise `ValueError` unless `dataloader` collates batches of the rows of `dataset`, for one step or more."""
    iterate = getattr(type(dataloader), "__iter__", None)
    is_standard = iterate in (DataLoader.__iter__, DataLoaderShard.__iter__, DataLoaderDispatcher.__iter__)
    if not is_standard or dataloader.batch_sampler is None or is_stream(dataloader.dataset) != is_stream(dataset):
        raise ValueError(
            f"get_train_dataloader returned a {type(dataloader).__name__} that does not collate batches from the "
            "rows of train_dataset, so no row can be skipped or scored. Return a torch DataLoader with a batch_size "
            "or a batch_sampler."
        )
    if is_stream(dataset):
        return
    if len(dataloader.dataset) != (row_count := len(dataset)):
        raise ValueError(
            f"get_train_dataloader reads {len(dataloader.dataset)} rows, but train_dataset has {row_count}, so scores "
            "would belong to other rows. Pass those rows as train_dataset."
        )
    if len(dataloader) == 0:
        raise ValueError(
            f"An epoch would have no batches, because train_dataset has only {row_count} rows. Add rows, lower "
            f"per_device_train_batch_size={args.per_device_train_batch_size} or turn off dataloader_drop_last."
        )
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs <= 0):
        raise ValueError(
            f"There is nothing to train with num_train_epochs={args.num_train_epochs} and max_steps={args.max_steps}."
        )
