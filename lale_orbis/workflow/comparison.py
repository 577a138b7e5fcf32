"""Run `compare` or the blend study on a prepared dataset, and write the results into a run directory.

`settings` are the arguments of those functions, and `run_options` the remaining ones of `open_run_directory`.
"""

from typing import Any

import pandas as pd

from ..files.filesystem import write_atomically
from ..files.tables import TableSource
from ..files.writing import write_table
from . import LEARNER_FORMS
from .preparation import PreparedDataset
from .run_directory import COMPARISON_FILES, JOURNAL_FILE, STUDY_FILES, open_run_directory, write_text


def compare_methods(
    dataset: PreparedDataset, source: TableSource, learner: str, settings: dict[str, Any], **run_options: Any
) -> pd.DataFrame:
    """Call `compare` with the named `learner`."""
    from sklearn.pipeline import make_pipeline

    from ..baselines.comparison import compare
    from ..learners import make_learner
    from ..report.formatting import format_labels
    from ..report.pages import comparison_page
    from .search import describe_source

    identity = {name: settings[name] for name in ("threshold", "cv", "max_evals", "random_state", "methods")}
    identity |= dataset.info | dataset.roles | {"learner": learner, "person": dataset.person_column}
    estimator = make_pipeline(make_learner("prepare", form=LEARNER_FORMS[learner]), make_learner(learner))
    arguments: dict = dataset.info | {
        "people": dataset.people,
        "sample_weight": dataset.get_column("weights"),
    }
    with open_run_directory(
        file_names=COMPARISON_FILES, table=dataset.frame, settings=identity, **run_options
    ) as directory:
        comparison = compare(dataset.X, dataset.y, estimator=estimator, **arguments, **settings)
        if directory is not None:
            facts = describe_source(dataset, source) | {
                "Favorable outcome": format_labels(dataset.info["favorable_labels"]),
                "Protected attributes": ", ".join(
                    str(entry["feature"]) for entry in dataset.info["protected_attributes"]
                ),
                "Rows": f"{len(dataset.y):,}, in {settings['cv']} folds",
                "Learner": learner,
                "Trials of the search": f"{settings['max_evals'] or 'Chosen automatically'} in each fold",
                "Seed": str(settings["random_state"]),
            }
            write_table(comparison, directory.path / "comparison.csv")
            write_text(
                directory.path / "comparison.html", comparison_page(comparison, facts, settings["threshold"])
            )
    return comparison


def compare_blends(
    dataset: PreparedDataset, method: str, settings: dict[str, Any], **run_options: Any
) -> pd.DataFrame:
    """Call `run_blend_study` with the repair `method`."""
    from .blend_study import run_blend_study

    identity = {name: settings[name] for name in ("threshold", "random_state")}
    identity |= dataset.info | dataset.roles | {"method": method}
    with open_run_directory(
        file_names=STUDY_FILES, table=dataset.frame, settings=identity, **run_options
    ) as directory:
        results = run_blend_study(
            dataset.X,
            dataset.y,
            **dataset.info,
            sample_weight=dataset.get_column("weights"),
            people=False if dataset.people is None else dataset.people,
            orbis_parameters={"method": method, "keep_features": dataset.parameters["keep_features"]},
            journal=directory and directory.path / JOURNAL_FILE,
            **settings,
        )
        if directory is not None:
            from matplotlib.figure import Figure

            from ..report.plots import plot_blend_study

            figure = Figure(layout="constrained")
            plot_blend_study(results, figure.subplots(), threshold=settings["threshold"])
            write_table(results, directory.path / "study.csv")
            with write_atomically(directory.path / "study.png") as figure_path:
                figure.savefig(figure_path, dpi=150)
    return results
