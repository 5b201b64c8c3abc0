"""Choose the cheapest way to run a batch: as it is, in length groups, or with its sequences packed."""

from dataclasses import dataclass, replace

import numpy as np

from hf_dihcl.sampling.cost_model import CostModel, split_by_length
from hf_dihcl.sampling.packing import estimate_layer_cost, find_cheapest_packing
from hf_dihcl.trainers.collation import BatchInfo
from hf_dihcl.trainers.layer_packer import LayerPacker
from hf_dihcl.trainers.padding import LengthGroup, build_group

# Padding is removed only where the cost model predicts at least this fraction of a pass's time to be saved.
MIN_SAVING = 0.03


@dataclass(frozen=True)
class GroupPlanner:
    """Plans one batch. Costs are in columns of one of its rows.

    Attributes:
        spans: Those of `info`.
        flops_per_position: Of a forward and backward pass.
        packer: None if the sequences cannot be packed.
        can_trim: Whether columns may be removed.
    """

    info: BatchInfo
    spans: np.ndarray
    cost_model: CostModel
    flops_per_position: float
    packer: LayerPacker | None
    can_trim: bool

    def plan_groups(self, max_group_count: int) -> tuple[list[LengthGroup], bool]:
        """Return the batch's length groups, and whether they save at least `MIN_SAVING`."""
        pass_cost = self._convert_flops(self.cost_model.pass_cost)
        max_cost = (1 - MIN_SAVING) * (len(self.spans) * self.info.width + pass_cost)
        plans = [self._split_rows(pass_cost, max_group_count)]
        if self.packer and np.diff(self.spans).sum() + pass_cost + self._get_packing_cost() < max_cost:
            # Where the layers are packed, a further group saves only the work outside them.
            groups = self._split_rows(pass_cost / max(1 - self.packer.flop_share, 1e-9), max_group_count)
            plans.append(list(map(self._pack_if_cheaper, groups)))
        costs = [sum(self._estimate_cost(group) + pass_cost for group in groups) for groups in plans]
        return plans[costs.index(min(costs))], min(costs) < max_cost

    def _split_rows(self, pass_cost: float, max_group_count: int) -> list[LengthGroup]:
        if not self.can_trim:
            return [LengthGroup(np.arange(len(self.spans)), slice(0, self.info.width))]
        positions = split_by_length(self.spans[:, 1] - self.spans[:, 0], pass_cost, max_group_count)
        return [build_group(each, self.spans, self.info.width, self.cost_model.width_multiple) for each in positions]

    def _pack_if_cheaper(self, group: LengthGroup) -> LengthGroup:
        assert self.packer is not None
        spans = group.get_sequence_spans(self.spans, self.info.sequences_per_row)
        packing = find_cheapest_packing(spans, self.packer.max_width, self.cost_model.width_multiple)
        return min(group, replace(group, packing=packing), key=self._estimate_cost)

    def _estimate_cost(self, group: LengthGroup) -> float:
        if self.packer is None:
            return group.size
        layer_cost, fixed_cost = estimate_layer_cost(len(group.positions), group.width), 0.0
        if group.packing is not None:
            layer_cost = estimate_layer_cost(group.packing.row_count, group.packing.width) / self.info.sequences_per_row
            fixed_cost = self._get_packing_cost()
        layer_cost *= self.info.width / estimate_layer_cost(1, self.info.width)
        return (1 - self.packer.flop_share) * group.size + self.packer.flop_share * layer_cost + fixed_cost

    def _get_packing_cost(self) -> float:
        assert self.packer is not None
        return self._convert_flops(self.packer.module_count * self.cost_model.module_cost)

    def _convert_flops(self, flops: float) -> float:
        return flops / self.flops_per_position
