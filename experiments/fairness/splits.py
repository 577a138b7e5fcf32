"""One method on one split of one table, scored on a held-out third of the rows."""

import warnings

import numpy as np

from lale_orbis import OrbisSearch, audit, datasets, fair_stratified_train_test_split, metrics
from lale_orbis.groups import REFERENCE, compute_favorable_mask

from ..runner import derive_seed
from ..samples import THRESHOLD, Rows, Sample, add_monitored_groups, get_group_levels

# Each method's changes to the default search.
SEARCHES = {
    "search": {},
    "all_attributes": {},
    "geometric": {"objective": "geometric"},
}
ON_PAPER_COLUMNS = {"all_attributes", "geometric"}
OXONFAIR_GROUPS = {"oxonfair": "hard", "oxonfair_soft": "soft", "group_thresholds": "true"}


def run_split(quick, job):
    name, method = job["dataset"], job["method"]
    X, y, info = datasets.load(name, variant="paper" if method in ON_PAPER_COLUMNS else "default")
    if quick:
        X, y = X[:900], y[:900]
    if method not in ON_PAPER_COLUMNS:
        info = info | {"protected_attributes": info["protected_attributes"][:1]}
    info = add_monitored_groups(X, info)
    seed = derive_seed(name, job["split"])
    X, X_test, y, y_test = fair_stratified_train_test_split(X, y, **info, test_size=1 / 3, random_state=seed)

    def score_decisions(model, decisions, **metadata):
        audited = audit(X_test, y_test, decisions, **info, intersectional=False)
        return {
            "model": model,
            "balanced_accuracy": audited.overall["balanced_accuracy"],
            "disparate_impact": metrics.symmetric_disparate_impact_score(X_test, y_test, decisions, **info),
            "worst_ratio": audited.worst_guarded.estimate,
            "favorable_rate": audited.overall["favorable_rate"],
            **metadata,
        }

    if method in SEARCHES:
        settings = SEARCHES[method] | ({"max_evals": 3} if quick else {})
        search = OrbisSearch(**info, **settings, intersectional=False, n_jobs=1, random_state=seed).fit(X, y)
        winner = {"verdict": search.verdict_, "learner": search.best_.learner, "repair": search.best_.repair}
        rows = [score_decisions(method, search.predict(X_test), **winner)]
        if method == "search":
            bound = search.frontier_.bound[search.frontier_.unmitigated].item()
            rows.append(
                score_decisions("unmitigated", search.unmitigated_estimator_.predict(X_test), bound=bound)
            )
        return rows

    split = Sample(_convert_to_rows(X, y, info), _convert_to_rows(X_test, y_test, info), info, seed)
    labels = np.array([y[split.train.y == favorable].iloc[0] for favorable in (0, 1)])
    with warnings.catch_warnings(action="ignore"):
        predictions = _run_oxonfair(split) if method == "oxonfair" else {method: _run_gradient(split)}
    return [
        score_decisions(model, labels[np.asarray(decisions, dtype=int)])
        for model, decisions in predictions.items()
    ]


def _convert_to_rows(X, y, info):
    in_reference = get_group_levels(X, info["protected_attributes"][0]) == REFERENCE
    return Rows(X, compute_favorable_mask(y, info["favorable_labels"]).astype(int), in_reference.astype(int))


def _run_oxonfair(split):
    from ..peers import OxonFair

    oxonfair = OxonFair(split, n_folds=3)
    test_inputs = oxonfair.build_inputs(split.test)
    rules = {model: oxonfair.fit_best_rule(THRESHOLD, groups) for model, groups in OXONFAIR_GROUPS.items()}
    return {model: rule.predict(test_inputs[learner]) for model, (learner, rule) in rules.items()}


def _run_gradient(split):
    from ..peers import fit_exponentiated_gradient, fit_preparation

    prepare, matrix = fit_preparation(split)
    model = fit_exponentiated_gradient("lightgbm", matrix, split.train.y, split.train.group, THRESHOLD)
    return model.predict(prepare.transform(split.test.X), random_state=split.seed)
