"""RQ3 under the paper's protocol (Figure 6, Table 5): which blend should a search maximize?"""

from typing import Any

import pandas as pd
from lale.operators import make_choice, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from experiments.runner import Job, Rows, derive_seed
from lale_orbis import run_blend_study

from .objectives import report_objectives
from .protocol import LEARNERS, load_encoded
from .study import Study, main

REPEAT_COUNT, TRIAL_COUNT = 3, 20
# The names that the other studies' tables and figures use.
_REPORT_COLUMNS = {"blend": "objective", "repeat": "run", "balanced_accuracy": "ba", "disparate_impact": "di"}


def build_planned_estimator() -> Any:
    """The paper's choice of four estimators. As plain scikit-learn objects, they are not tuned."""
    return make_choice(
        *(
            make_pipeline(FunctionTransformer(convert_matrix), create_learner())
            for create_learner, convert_matrix in LEARNERS.values()
        )
    )


def study_dataset(budget: dict[str, int], job: Job) -> Rows:
    """Run the study on one dataset. With this seed, repeat `n` holds out fold `n` of `split_fold`."""
    table = load_encoded(str(job["dataset"]))
    results = run_blend_study(
        table.X,
        table.y,
        **table.info,
        people=False,
        estimator=build_planned_estimator(),
        orbis_parameters={
            "combine": "and",
            "pool_others": True,
            "redact": False,
            "keep_features": list(table.X),
        },
        **budget,
        n_jobs=1,
        progress=False,
        random_state=derive_seed(job["dataset"]),
    )
    return results.assign(source="run_blend_study").to_dict("records")


def rename_for_report(results: pd.DataFrame) -> pd.DataFrame:
    return results.rename(columns=_REPORT_COLUMNS)


def compute(study: Study) -> None:
    n_repeats, max_evals = (2, 4) if study.quick else (REPEAT_COUNT, TRIAL_COUNT)
    jobs: list[Job] = [{"dataset": dataset} for dataset in study.chosen_datasets]
    study.run_jobs("rq3", jobs, study_dataset, shared={"n_repeats": n_repeats, "max_evals": max_evals})


def report(study: Study) -> None:
    results = study.read_results("rq3")
    report_objectives(study, "rq3", rename_for_report(results), with_paper=True)
    sources = results.groupby("source")["dataset"].unique().map(", ".join)
    study.publish_table("rq3_sources", sources.rename_axis("Computed by").to_frame("Datasets"))


if __name__ == "__main__":
    main(__doc__, compute, report)
