"""Five bias repair levels by four estimators (Figures 1 and 10 to 13, Tables 2 and 6 to 9)."""

from . import plots
from .cells import FOLDS, ORBIS, compute_cells
from .protocol import LEARNERS
from .rq2 import SHARED_WITH_RQ1
from .study import Study, main
from .tables import compare_with_paper, summarize_results

LEVELS = [0, 25, 50, 75, 100]
FIGURE_1 = "meps20"


def list_methods(learner: str) -> list[str]:
    return [learner, *(f"OR{level}({learner})" for level in LEVELS)]


def compute(study: Study) -> None:
    compute_cells(study, "rq1", SHARED_WITH_RQ1)
    for learner in LEARNERS:  # cheapest first
        methods = list_methods(learner)[:2] if study.quick else list_methods(learner)
        compute_cells(study, "levels", [method for method in methods if method not in ("LR", ORBIS)])


def report(study: Study) -> None:
    summary = summarize_results(study.read_results("rq1", "levels"))
    example = study.datasets[0] if study.quick else FIGURE_1
    figure, axes = plots.create_grid(len(LEARNERS))
    for axis, learner in zip(axes, LEARNERS, strict=True):
        style = plots.assign_level_styles(learner, LEVELS)
        if learner in summary.index.unique("method"):
            table = compare_with_paper(summary, study.datasets, list_methods(learner), FOLDS)
            study.publish_table(f"levels_{learner}", table)
            plots.save_figure(
                study, f"levels_{learner}", plots.plot_by_dataset(summary, study.datasets, style)
            )
        plots.draw_scatter(axis, summary, example, style)
        axis.set(title=f"{example}, {learner}", ylim=(0.48, 0.8))
        for line in axis.lines:  # one legend serves the four estimators
            line.set_label(line.get_label().replace(f"({learner})", "").replace(learner, "No repair"))
    plots.label_figure(figure, plots.AXIS_NAMES["di"], "Balanced accuracy")
    plots.save_figure(study, "levels", figure)


if __name__ == "__main__":
    main(__doc__, compute, report)
