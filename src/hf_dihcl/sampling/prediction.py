"""Combine every score that a row has into one prediction of its gradient norm."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

import numpy as np

from hf_dihcl.sampling.calibration import NormCalibrator
from hf_dihcl.utils.state import StateDict


class Source(StrEnum):
    """Where a score comes from."""

    DIH = auto()  # the row's earlier visits in this run
    INITIAL = auto()  # an earlier run
    TOKENS = auto()  # `TokenModel`
    COMBINED = auto()  # the geometric mean of the predictions from those three
    FRESH = auto()  # a forward pass in the same step


type Scores = Mapping[Source, np.ndarray]


@dataclass
class NormPredictor:
    """Trusts each source only as far as its scores have predicted the present model's gradients.

    Attributes:
        held_scores: By source and row, the scores that exist only until the row's visit has been applied.
    """

    calibrators: dict[Source, NormCalibrator] = field(default_factory=lambda: {x: NormCalibrator() for x in Source})
    held_scores: dict[Source, dict[int, float]] = field(default_factory=lambda: {Source.TOKENS: {}, Source.FRESH: {}})

    @property
    def recent_mean(self) -> float:
        """The mean squared gradient norm of the plain run's rows, in the last update."""
        return self.calibrators[Source.DIH].state.recent_mean

    def predict_squared_norms(self, scores: Scores) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's expected squared gradient norm, and whether it has a calibrated score."""
        source, values = (Source.COMBINED, self._combine(scores)) if len(scores) > 1 else next(iter(scores.items()))
        calibrator = self.calibrators[source]
        return calibrator.predict_squared_norms(values), np.isfinite(values) & calibrator.is_calibrated

    def hold_scores(self, source: Source, indices: np.ndarray, scores: np.ndarray) -> None:
        """Keep the scores of the rows at `indices` for `update`."""
        self.held_scores[source].update(zip(indices.tolist(), scores.tolist(), strict=True))

    def update(self, indices: np.ndarray, scores: Scores, norms: np.ndarray, weights: np.ndarray) -> None:
        """Add the visits of the rows at `indices`. `NormCalibrator.update` describes the other arguments."""
        scores = dict(scores)
        for source, held in self.held_scores.items():
            if held:
                scores[source] = np.array([held.pop(index, np.nan) for index in indices.tolist()])
        early_scores: Scores = {key: values for key, values in scores.items() if key is not Source.FRESH}
        if len(early_scores) > 1:
            scores[Source.COMBINED] = self._combine(early_scores)
        for source, values in scores.items():
            self.calibrators[source].update(values, norms, weights)

    def state_dict(self) -> StateDict:
        return {
            "calibrators": {str(source): each.state_dict() for source, each in self.calibrators.items()},
            "held": {
                str(source): {"indices": np.array(list(held), np.int64), "scores": np.array(list(held.values()), float)}
                for source, held in self.held_scores.items()
            },
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for source, state in state_dict["calibrators"].items():
            self.calibrators[Source(source)].load_state_dict(state)
        for source, held in state_dict.get("held", {}).items():
            self.hold_scores(Source(source), **held)

    def _combine(self, scores: Scores) -> np.ndarray:
        predictions = np.array([self.calibrators[key].predict_squared_norms(x) for key, x in scores.items()])
        is_known = np.array([np.isfinite(x) & self.calibrators[key].is_calibrated for key, x in scores.items()])
        log_sums, counts = np.log(predictions + 1e-300).sum(0, where=is_known), is_known.sum(0)
        return np.where(counts > 0, np.exp(log_sums / counts.clip(min=1) / 2), np.nan)
