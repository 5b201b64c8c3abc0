"""Save checkpoints only at points from which a run resumes exactly."""

from typing import Any

import torch
from transformers import TrainerCallback


class SavePointCallback(TrainerCallback):
    """Replaces Trainer's just-in-time callback, which may save inside a step, and at another step on each process."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.termination_signal = trainer, trainer._take_termination_signal()
        self.is_interrupted = self.is_save_deferred = False

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.is_interrupted = self.is_save_deferred = False
        if self.termination_signal is not None:
            self.termination_signal.install_handler()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.termination_signal is not None and self._is_signal_received_by_any_process():
            self.termination_signal.clear()
            self.is_interrupted = control.should_training_stop = True
            self.trainer._save_checkpoint_now()
            control.should_save = control.should_evaluate
        elif control.should_save and (state.epoch % 1 == 0 or control.should_epoch_stop):
            # A resumed run starts at the next epoch, so this epoch's evaluation must precede the checkpoint.
            self.is_save_deferred, control.should_save = True, False

    def _is_signal_received_by_any_process(self) -> bool:
        is_received, accelerator = self.termination_signal.is_received, self.trainer.accelerator
        if accelerator.num_processes == 1:
            return is_received
        return bool(accelerator.reduce(torch.tensor(float(is_received), device=accelerator.device), "sum"))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.is_interrupted and state.epoch % 1 and state.global_step < state.max_steps:
            control.should_evaluate = control.should_save = False
        elif self.is_save_deferred or (self.trainer._last_saved_step == state.global_step and control.should_evaluate):
            # Evaluation draws random numbers, and a resumed run would start after it.
            self.is_save_deferred, control.should_save = False, True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.is_hyper_param_search:
            self.trainer._save_final_state()
        if self.termination_signal is not None:
            self.termination_signal.restore_handler()
