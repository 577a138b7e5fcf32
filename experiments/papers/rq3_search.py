"""RQ3 with this project's search: the five blends and the constrained objective, on the same test rows."""

import numpy as np

from experiments.runner import Job, Rows, derive_seed
from lale_orbis import OrbisSearch
from lale_orbis.groups import compute_favorable_mask

from .objectives import OBJECTIVES, report_objectives
from .protocol import load_dataset, split_fold
from .rq3 import REPEAT_COUNT
from .study import Study, main


def evaluate_search(max_evals: int | None, job: Job) -> Rows:
    """Fit `OrbisSearch` on the unencoded training rows of an RQ3 repeat, and score it on the test rows."""
    X, y, info = load_dataset(str(job["dataset"]))
    train, test = split_fold(job["dataset"], job["run"])
    settings = {"max_evals": max_evals, "cv": 3, "intersectional": False, "n_jobs": 1, "progress": False}
    seed = derive_seed(job["dataset"], job["run"])
    model = OrbisSearch(**info, objective=job["objective"], **settings, random_state=seed)
    model.fit(X.loc[train.X.index], y.loc[train.X.index])
    is_favorable = compute_favorable_mask(
        model.predict(X.loc[test.X.index]), info["favorable_labels"], require_match=False
    )
    scores = test.compute_scores(np.asarray(is_favorable, dtype=int))
    winner = model.best_[["learner", "repair", "verdict"]].to_dict()
    return [winner | {"ba": scores["ba"], "di": scores["di"]}]


def compute(study: Study) -> None:
    jobs: list[Job] = [
        {"dataset": dataset, "run": run, "objective": objective}
        for run in range(1 if study.quick else REPEAT_COUNT)
        for dataset in study.chosen_datasets
        for objective in OBJECTIVES
    ]
    study.run_jobs("rq3_search", jobs, evaluate_search, shared=2 if study.quick else None)


def report(study: Study) -> None:
    report_objectives(study, "rq3_search", study.read_results("rq3_search"), with_paper=False)


if __name__ == "__main__":
    main(__doc__, compute, report)
