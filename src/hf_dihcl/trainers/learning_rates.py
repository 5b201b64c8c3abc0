"""Keep the learning rate right when a run takes other steps than the plain one."""

from contextlib import AbstractContextManager
from typing import Any

from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers.optimization import GreedyLR

from hf_dihcl.sampling.curriculum import Curriculum
from hf_dihcl.sampling.schedule import build_cyclic_cosine
from hf_dihcl.sampling.subset_curriculum import SubsetCurriculum
from hf_dihcl.trainers.dihcl_config import DIHCLConfig
from hf_dihcl.utils.attributes import override_attributes


def scale_update(optimizer: Optimizer, factor: float) -> AbstractContextManager[None]:
    """Within the context, `optimizer.step` multiplies the learning rate and the weight decay by `factor`.

    The step replaces `factor ** 2` plain ones, so Adam's momentum decays as over that many. Otherwise it would trail
    the weights by that much longer.

    The scheduler, callbacks and checkpoints never see the scaled values.
    """
    optimizer = optimizer.optimizer if isinstance(optimizer, DeepSpeedOptimizerWrapper) else optimizer
    step = optimizer.step

    def run_scaled_step(*args: Any, **kwargs: Any) -> Any:
        groups = optimizer.param_groups
        originals = [{key: group[key] for key in ("lr", "weight_decay", "betas") if group.get(key)} for group in groups]
        for group, values in zip(groups, originals, strict=True):
            for key, value in values.items():
                group[key] = (value[0] ** factor**2, *value[1:]) if key == "betas" else value * factor
        try:
            return step(*args, **kwargs)
        finally:
            for group, values in zip(groups, originals, strict=True):
                group.update(values)

    return override_attributes(optimizer, step=run_scaled_step)


def has_plain_schedule(args: Any, is_created_by_trainer: bool) -> bool:
    """Return whether the user sized the schedule, and so in steps of the plain run."""
    return not is_created_by_trainer or any(key.endswith("_steps") for key in args.lr_scheduler_kwargs or {})


def advance_plain_schedule(scheduler: Any, step_count: int) -> None:
    """Advance a scheduler over plain steps that were not taken, unless it follows a metric."""
    scheduler = scheduler.scheduler if isinstance(scheduler, DeepSpeedSchedulerWrapper) else scheduler
    if not isinstance(scheduler, ReduceLROnPlateau | GreedyLR):
        for _ in range(step_count):
            scheduler.step()


def advance_engine_schedule(scheduler: Any) -> None:
    """Advance a scheduler that DeepSpeed's engine owns, over a step without a backward pass."""
    if isinstance(scheduler, DeepSpeedSchedulerWrapper):
        advance_plain_schedule(scheduler, 1)


def build_episode_scheduler(
    config: DIHCLConfig, curriculum: Curriculum, optimizer: Optimizer, learning_rate: float
) -> LambdaLR | None:
    """Return the paper's cyclic cosine schedule, or None if `config` does not ask for it."""
    if not (config.episodes and isinstance(curriculum, SubsetCurriculum)) or config.episode_final_learning_rate is None:
        return None
    final_factor = config.episode_final_learning_rate / learning_rate
    return LambdaLR(optimizer, build_cyclic_cosine(curriculum.plan, config.episodes, final_factor))
