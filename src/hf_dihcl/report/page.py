"""Render a run's figures and rows as one HTML page."""

import base64
import hashlib
import html
import io
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from hf_dihcl.checkpoint.marks import build_report_mark
from hf_dihcl.checkpoint.table import NO_ROWS_MESSAGE
from hf_dihcl.report.figures import plot_classes, plot_data_map, plot_groups, plot_rows, plot_schedule, plot_stability
from hf_dihcl.report.previews import encode_data_url
from hf_dihcl.report.review import RowDescriber, build_review
from hf_dihcl.report.run import GROUP_FRACTION, HardnessRun, SyllabusRun, read_run
from hf_dihcl.report.syllabus import plot_syllabus, plot_task_losses
from hf_dihcl.report.text import replace_invalid_characters
from hf_dihcl.scores.label_issues import ISSUE_NAMES

ROWS_PER_SECTION = 16


@dataclass(repr=False)
class Report:
    """A rendered page, which a notebook displays inline.

    Attributes:
        html: The self-contained HTML document.
    """

    html: str

    def save(self, path: str | os.PathLike) -> Path:
        """Write the page as UTF-8.

        Args:
            path: The file to write. Missing parent directories are created.

        Returns:
            The file's path.
        """
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(self.html, encoding="utf-8")
        return Path(path)

    def _repr_html_(self) -> str:
        attributes = 'sandbox="allow-scripts allow-downloads" style="width:100%;height:800px;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def build_report(
    run_dir: str | os.PathLike, dataset: Any = None, *, tokenizer: Any = None, split: str = "train"
) -> Report:
    """Build the report of a stored run.

    Args:
        run_dir: An output directory or a checkpoint.
        dataset: The data, for showing its rows: a file, a directory, a Hub name, a DataFrame or a map-style dataset,
            also from before it was split or tokenised. Unset: the data that `hf-dihcl train` was given, if any.
        tokenizer: Decodes `input_ids`, for a `dataset` without a text column, and names each row's worst token.
        split: The split to open, if `dataset` names data that has several.

    Returns:
        The rendered page.

    Raises:
        FileNotFoundError: `run_dir` contains no run, or `dataset` does not exist.
        ValueError: The run's file is corrupt or precedes the first step, or `dataset` does not match the run.
    """
    run = read_run(run_dir)
    environment = Environment(loader=PackageLoader("hf_dihcl.report"), autoescape=True, undefined=StrictUndefined)
    # Without this, `tojson` would escape invalid characters, which could then not be replaced.
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    context: dict[str, Any]
    if isinstance(run, SyllabusRun):
        template_name, context = "syllabus.html", {"figures": {}}
    else:
        template_name, context = "hardness.html", _build_hardness_context(run, dataset, tokenizer, split)
    if syllabus := run if isinstance(run, SyllabusRun) else run.syllabus:
        plot_functions = [plot_syllabus, plot_task_losses][: 1 + bool(len(syllabus.measured_steps))]
        context["figures"] |= _encode_figures(syllabus, plot_functions)
    script = environment.get_template("review.js").render()
    page = environment.get_template(template_name).render(
        generator_tag=build_report_mark(run.run_id),
        run_name=Path(run_dir).resolve().name,
        run=run,
        syllabus=syllabus,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **context,
    )
    return Report(replace_invalid_characters(page))


def _build_hardness_context(run: HardnessRun, dataset: Any, tokenizer: Any, split: str) -> dict[str, Any]:
    if not run.row_count:
        return {"figures": _encode_figures(run, [plot_schedule]), "no_rows_message": NO_ROWS_MESSAGE}
    match, data_note = None, "Pass the dataset to see the rows themselves."
    if dataset is not None or run.rows.record:
        try:
            match = run.rows.locate_rows(dataset, split)
        except (OSError, ValueError) as error:
            if dataset is not None:
                raise
            data_note = f"The rows cannot be shown: {error}"
        else:
            run.rows.mark_duplicates(match)
    plot_functions: list[Callable[..., Figure]] = [plot_schedule, plot_groups, plot_rows, plot_stability]
    plot_functions += [plot_classes] if "label" in run.table else []
    plot_functions += [plot_data_map] if np.isfinite(run.table["confidence"]).any() else []
    describer, early_index = RowDescriber(run.rows, match, tokenizer), run.early_snapshot_index
    return {
        "issue_counts": dict(
            zip(ISSUE_NAMES, np.bincount(run.table["issue_type"], minlength=len(ISSUE_NAMES)).tolist(), strict=True)
        ),
        "unvisited_count": int((run.table["visits"] == 0).sum()),
        "data_note": None if match else data_note,
        "review": build_review(describer),
        "sampled_row_count": run.ranked_indices.shape[1],
        "early_epoch": run.snapshot_epochs[early_index],
        "last_epoch": run.snapshot_epochs[-1],
        "hard_overlap": run.compute_overlap(early_index, len(run.snapshot_epochs) - 1, hard=True),
        "random_overlap": GROUP_FRACTION,
        "figures": _encode_figures(run, plot_functions),
        "rows": {
            section: list(map(describer.describe_row, run.find_extreme_rows("dih", ROWS_PER_SECTION, largest)))
            for section, largest in {"hardest": True, "easiest": False}.items()
        },
    }


def _encode_figures(run: HardnessRun | SyllabusRun, plot_functions: Iterable[Callable[..., Figure]]) -> dict[str, str]:
    return {plot.__name__: _encode_figure(plot(run)) for plot in plot_functions}


def _encode_figure(figure: Figure) -> str:
    """Return an SVG data URL. Text is not converted to paths, so the browser's fonts render any script."""
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hf-dihcl"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return encode_data_url(buffer.getvalue(), "svg+xml")
