"""One self-contained HTML page about a run, and each of its figures as a function of the run's directory."""

try:
    from hf_dihcl.report.figures import (
        plot_classes,
        plot_data_map,
        plot_groups,
        plot_rows,
        plot_schedule,
        plot_stability,
    )
    from hf_dihcl.report.page import Report, build_report
    from hf_dihcl.report.syllabus import plot_syllabus, plot_task_losses
except ModuleNotFoundError as error:
    if error.name not in ("jinja2", "matplotlib", "PIL"):
        raise
    raise ImportError(f"Reports need {error.name}. Install hf-dihcl with its extra, [report].") from error

__all__ = [
    "Report",
    "build_report",
    "plot_classes",
    "plot_data_map",
    "plot_groups",
    "plot_rows",
    "plot_schedule",
    "plot_stability",
    "plot_syllabus",
    "plot_task_losses",
]
