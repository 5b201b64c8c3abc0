"""Describe what a run of `DIHCLTrainer` saved, for the log and for the model card."""

import shlex
from dataclasses import dataclass

from hf_dihcl.sampling.curriculum import Progress
from hf_dihcl.scores.label_issues import find_label_issues
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.trainers.dihcl_config import DIHCLConfig
from hf_dihcl.trainers.model_card import format_list
from hf_dihcl.trainers.padding import PaddingState
from hf_dihcl.utils.fields import get_changed_fields


@dataclass
class RunSummary:
    """The measured work of a run. Early stopping is not a saving: `Trainer` is counted up to the same position."""

    config: DIHCLConfig
    progress: Progress
    scores: RunScores
    padding: PaddingState
    kept_padding_reason: str
    rows_interact: bool
    note: str

    def get_metrics(self) -> dict[str, float]:
        """Return the metrics for the end of the run."""
        progress, padding, metrics = self.progress, self.padding, self.progress.get_cost_metrics()
        if progress.tokens:
            metrics["skipped_token_share"] = round(
                progress.skipped_tokens / (progress.tokens + progress.skipped_tokens), 4
            )
        if padding.collated_positions:
            metrics["trimmed_padding_share"] = round(1 - padding.computed_positions / padding.collated_positions, 4)
        if non_finite_count := self.scores.count_non_finite_visits():
            metrics["non_finite_visits"] = non_finite_count
        return metrics

    def format_log_message(self, output_directory: str) -> str:
        """Return a few lines: what was skipped or why nothing was, the suspect rows, and the report's command."""
        metrics = self.get_metrics()
        if metrics["visits_saved"] > 0:
            tokens = (
                f" and {metrics['skipped_token_share']:.0%} of the tokens" if "skipped_token_share" in metrics else ""
            )
            lines = [
                f"Skipped {metrics['visits_saved'] / metrics['plain_visits']:.0%} of Trainer's row visits{tokens}."
            ]
            if "scoring_visits" in metrics:
                lines.append(f"With the passes that scored rows, the cost was {metrics['cost']:.0%} of Trainer's.")
        else:
            lines = [f"Skipped no rows, because {self._explain_no_skipping()}."]
        if metrics.get("trimmed_padding_share"):
            lines.append(f"Removing padding made the batches {metrics['trimmed_padding_share']:.0%} smaller.")
        elif self.kept_padding_reason:
            lines.append(f"Padding was kept, because {self.kept_padding_reason}.")
        if (snapshot := self.scores.get_visited_snapshot()).state.is_diverged:
            lines.append(self._describe_divergence())
        elif (issues := find_label_issues(snapshot.tracker.state)).suspect_count is not None:
            lines.append(f"{issues.suspect_count:,} of {self.scores.row_count:,} rows look mislabelled.")
        elif self.scores.row_count:
            lines.append(f"No label is flagged, because {issues.abstention_reason}.")
        if self.scores.row_count:
            lines.append(
                f"To see the hardest and the most suspect rows: hf-dihcl report {shlex.quote(output_directory)}"
            )
        else:
            lines.append("To keep the scores of a stream's rows, set DIHCLConfig.id_column.")
        return "\n".join(f"DIHCL: {line}" for line in lines)

    def format_card_section(self) -> list[str]:
        """Return the paragraphs of the model card's section."""
        config, metrics = self.config, self.get_metrics()
        method = "rows were sampled by their history, with weights that keep the expected gradient."
        if config.uses_epoch_subsets:
            method = "after a warm start, each epoch trained on a subset of the rows, selected by their history."
        scoring = f" Scoring passes covered {metrics.get('scoring_visits', 0):,} more rows." * (
            "scoring_visits" in metrics
        )
        settings = {**get_changed_fields(config), "hardness": self.scores.tracker.settings.measure}
        if settings.get("initial_scores_path"):
            settings["initial_scores_path"] = "an earlier run"  # the card may be published, and the path is private
        return [
            "Trained with hf-dihcl, by curriculum learning with dynamic instance hardness (Zhou, Wang and Bilmes, "
            f"NeurIPS 2020): {method}",
            f"The run made {metrics['visits']:,} sample visits. Up to the same point, plain `Trainer` makes "
            f"{metrics['plain_visits']:,}.{scoring} {self.note}".strip(),
            *([self._describe_divergence()] if self.scores.get_visited_snapshot().state.is_diverged else []),
            format_list(settings | {"selection": config.selection_name}),
        ]

    def _describe_divergence(self) -> str:
        count = self.scores.count_non_finite_visits()
        return f"The run diverged: the loss was NaN or infinite in {count:,} visits, including most of the last ones."

    def _explain_no_skipping(self) -> str:
        config = self.config
        if config.budget == 1 or config.min_share == 1:
            return "budget=1 asks for every row" if config.budget == 1 else "min_share=1 asks for every row"
        if len(self.progress.epoch_steps) <= (config.warm_epochs or config.uses_epoch_subsets):
            return "skipping starts after the first epoch or `warm_epochs`, which yield the scores"
        if config.uses_epoch_subsets:
            return "every planned subset had all rows"
        if self.rows_interact:
            return "the loss depends on the other rows of each batch, so skipping would change the objective"
        if len(self.progress.epoch_steps) == 1 or not self.scores.row_count:
            return "no score showed a row to be learnt before its first visit"
        return "every step's rows still contributed too much of its gradient"
