"""Decide for each batch whether, and in which length groups, it is run without its padding."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hf_dihcl.sampling.cost_model import MAX_GROUP_COUNT, CostModel
from hf_dihcl.trainers.collation import BatchInfo
from hf_dihcl.trainers.data_parallel import DataParallelGroup
from hf_dihcl.trainers.group_planner import GroupPlanner
from hf_dihcl.trainers.layer_packer import LayerPacker
from hf_dihcl.trainers.padding import LengthGroup, PaddingState, Trimming, can_select_rows, find_sequence_keys
from hf_dihcl.trainers.padding_check import MODEL_ERRORS, CheckResult
from hf_dihcl.trainers.step_loader import LoadedBatch
from hf_dihcl.utils.state import Stateful

logger = logging.getLogger("hf_dihcl")

REQUIRED_CHECK_COUNT = 2
# With several processes, considering a check takes a collective, so only this many batches are considered.
MAX_DISTRIBUTED_ATTEMPTS = 8


class PaddingTrimmer(Stateful[PaddingState]):
    """Checks the first batches that have padding worth removing, and then plans the groups of every batch.

    Attributes:
        kept_padding_reason: Why the last batch that kept its padding did so, as a clause.
    """

    kept_padding_reason = ""

    def __init__(self, group: DataParallelGroup, packer: LayerPacker | None = None) -> None:
        self.group, self.packer, self.state = group, packer, PaddingState(can_pack=packer is not None)

    def get_groups(
        self,
        batch: LoadedBatch,
        inputs: Mapping[str, Any],
        cost_model: CostModel,
        is_encoder_decoder: bool,
        can_split: bool,
        run_check: Callable[[bool], CheckResult] | None,
    ) -> list[LengthGroup] | None:
        """Return the groups to run `inputs` in, or None to run them as they are.

        Args:
            batch: The batch as it was loaded.
            inputs: The batch as it reached `compute_loss`.
            cost_model: The model's fixed costs.
            is_encoder_decoder: Whether the labels have a length of their own.
            can_split: Whether the loss may be computed from several groups, as far as is known.
            run_check: `check_trimming` for this batch, as a function of its `can_split`. None runs no check.
        """
        state, info, is_distributed = self.state, batch.info, self.group.size > 1
        is_checked = state.check_count >= REQUIRED_CHECK_COUNT
        if state.trimming == Trimming.NONE:
            self.record_kept_padding(batch, "a check could not confirm the same loss and gradient without it")
            return None
        if not state.flops_per_position:
            self.record_kept_padding(batch, "the model's operations were not counted before its last batch")
            return None
        if is_distributed and not is_checked and state.attempt_count >= MAX_DISTRIBUTED_ATTEMPTS:
            self.record_kept_padding(
                batch, f"the first {MAX_DISTRIBUTED_ATTEMPTS} batches had too little of it for a check"
            )
            return None
        if not info.has_padding and (is_checked or not is_distributed):
            return None

        groups: list[LengthGroup] = []
        is_faster = False
        keys = self._find_trimmed_keys(info, inputs, is_encoder_decoder)
        # DDP finds the unused parameters, and trainers run their collectives, once for each forward pass.
        can_split = can_split and not is_distributed and state.trimming != Trimming.ONE_GROUP
        if info.spans is not None and keys:
            can_split &= len(info.spans) == batch.layout.row_count
            can_split &= can_select_rows(inputs, len(info.spans), info.sequences_per_row)
            packer = self.packer if state.can_pack else None
            can_trim = not is_checked or state.trimming != Trimming.UNKNOWN
            planner = GroupPlanner(info, info.spans, cost_model, state.flops_per_position, packer, can_trim)
            groups, is_faster = planner.plan_groups(MAX_GROUP_COUNT if can_split else 1)
        if is_checked and is_faster:
            return groups
        if not groups:
            self.record_kept_padding(batch, "the model's inputs do not have the shape of the collator's attention mask")
        elif is_faster:
            self.record_kept_padding(batch, "the checks that must precede its removal were not finished")
        else:
            self.record_kept_padding(batch, "removing it was estimated to save no time on this device")
        if is_checked or run_check is None:
            return None

        state.attempt_count += 1
        group_counts, are_faster = zip(*self.group.gather((len(groups), is_faster)), strict=True)
        if all(group_counts) and any(are_faster):
            state.sequence_keys = keys
            self._check(lambda: run_check(can_split))
        return None

    def _find_trimmed_keys(self, info: BatchInfo, inputs: Mapping[str, Any], is_encoder_decoder: bool) -> list[str]:
        """Return the inputs to cut columns from, or none if their shapes do not allow that to save any work."""
        shape = None if info.spans is None else (len(info.spans) * info.sequences_per_row, info.width)
        known_keys = self.state.sequence_keys
        if any(getattr(inputs.get(key), "shape", ())[:2] != shape for key in ("attention_mask", *known_keys)):
            return []
        keys = known_keys or find_sequence_keys(inputs, is_encoder_decoder)
        # Whisper's features, for one, have their frames on another axis than the mask.
        return keys if set(keys) - {"attention_mask", "labels"} else []

    def record_kept_padding(self, batch: LoadedBatch, reason: str) -> None:
        """Set `kept_padding_reason`, if `batch` has any padding."""
        if batch.info.has_padding:
            self.kept_padding_reason = reason

    def _check(self, run_check: Callable[[], CheckResult]) -> None:
        try:
            result = run_check()
        except MODEL_ERRORS as error:
            logger.info(f"Padding is kept, because the model raised an error without it: {error!r}")
            result = CheckResult(Trimming.NONE)
            if isinstance(error, torch.OutOfMemoryError):
                torch.accelerator.empty_cache()
        trimmings, packing_results = zip(*self.group.gather(result), strict=True)
        self.state.can_pack &= all(packing_results)
        results = {*trimmings, Trimming(self.state.trimming)} - {Trimming.UNKNOWN}
        agreed = Trimming.NONE if Trimming.NONE in results else Trimming.ONE_GROUP
        if results:
            self.state.trimming = results.pop() if len(results) == 1 else agreed
        self.state.check_count += self.state.can_pack or self.state.trimming != Trimming.UNKNOWN
