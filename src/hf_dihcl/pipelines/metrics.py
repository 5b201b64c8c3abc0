"""Each task's metrics, as `evaluate` modules that need no download."""

import uuid
from typing import Any

import evaluate
import numpy as np
from datasets import Features, List, Value
from transformers import EvalPrediction

from hf_dihcl.data.arguments import Task

IGNORE_INDEX = -100


class TaskMetric(evaluate.Metric):
    """A metric whose predictions and references both have the type `feature`."""

    feature: Any = Value("int64")

    def _info(self) -> evaluate.MetricInfo:
        features = Features({"predictions": self.feature, "references": self.feature})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    @classmethod
    def compute_metrics(cls, prediction: EvalPrediction) -> dict[str, float]:
        """Return the metrics of an evaluation, as `Trainer` expects of its `compute_metrics`."""
        outputs = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
        predictions, references = cls.decode_outputs(outputs, prediction.label_ids)
        metric = cls(keep_in_memory=True, experiment_id=uuid.uuid4().hex)
        values = metric.compute(predictions=predictions, references=references)
        return {name: float(value) for name, value in values.items()}

    @staticmethod
    def decode_outputs(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions and references, given the model's outputs."""
        raise NotImplementedError


class ClassAccuracy(TaskMetric):
    """Overall and worst-class accuracy."""

    @staticmethod
    def decode_outputs(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.argmax(-1), labels

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        references = np.asarray(references)
        is_correct = np.asarray(predictions) == references
        class_accuracies = [is_correct[references == label].mean() for label in np.unique(references)]
        return {"accuracy": is_correct.mean(), "worst_class_accuracy": min(class_accuracies)}


class LabelSetScores(TaskMetric):
    """Micro-averaged F1, and the share of rows whose labels are all right."""

    feature = List(Value("bool"))

    @staticmethod
    def decode_outputs(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs > 0, labels > 0.5

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        predictions, references = np.asarray(predictions), np.asarray(references)
        f1 = 2 * (predictions & references).sum() / max(predictions.sum() + references.sum(), 1)
        return {"f1": f1, "exact_match": (predictions == references).all(1).mean()}


class RegressionScores(TaskMetric):
    """Root mean squared error, and the share of the targets' variance that is explained."""

    feature = Value("float64")

    @staticmethod
    def decode_outputs(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.ravel(), labels.ravel()

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        references = np.asarray(references)
        squared_error = np.square(np.asarray(predictions) - references).mean()
        return {"rmse": squared_error**0.5, "r2": 1 - squared_error / (references.var() or np.nan)}


class TokenAccuracy(TaskMetric):
    """The share of next tokens that are predicted. The outputs are the result of `predict_tokens`."""

    @staticmethod
    def decode_outputs(outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_target = labels[:, 1:] != IGNORE_INDEX
        return outputs[:, :-1][is_target], labels[:, 1:][is_target]

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        return {"token_accuracy": np.equal(np.asarray(predictions), np.asarray(references)).mean()}


def predict_tokens(logits: Any, labels: Any) -> Any:
    """Reduce a batch's logits to token IDs, so that an evaluation does not accumulate them."""
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)


# Each task's metrics, and the name of the one that `hf-dihcl compare` shows.
METRICS: dict[Task, tuple[type[TaskMetric], str]] = {
    Task.IMAGE_CLASSIFICATION: (ClassAccuracy, "accuracy"),
    Task.TEXT_CLASSIFICATION: (ClassAccuracy, "accuracy"),
    Task.MULTI_LABEL: (LabelSetScores, "f1"),
    Task.REGRESSION: (RegressionScores, "rmse"),
    Task.CAUSAL_LM: (TokenAccuracy, "token_accuracy"),
    Task.PROMPT_COMPLETION: (TokenAccuracy, "token_accuracy"),
}
