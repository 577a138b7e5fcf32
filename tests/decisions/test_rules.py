from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import linprog

from lale_orbis import FairDecisionClassifier, OrbisSearch, audit
from lale_orbis.decisions import rules
from lale_orbis.decisions.calibration import compute_log_odds
from lale_orbis.decisions.candidates import measure_rules
from lale_orbis.decisions.evaluator import CandidateEvaluator
from lale_orbis.decisions.scores import GroupClasses, Scores, combine_scores
from lale_orbis.fairness import constraints
from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.goal import Goal
from lale_orbis.groups import Groups
from lale_orbis.utils import schemas


def test_parity_rule_is_near_the_optimum_of_a_linear_program():
    # The true P(group, outcome | x), for 400 values of x.
    probabilities = np.random.default_rng(0).dirichlet([0.9, 0.06, 0.7, 0.4, 0.4, 0.5], size=400)
    counts = np.rint(probabilities * 150).astype(int)
    joint = np.repeat(counts / counts.sum(axis=1, keepdims=True), counts.sum(axis=1), axis=0)
    cells = np.repeat(np.tile(np.arange(6), 400), counts.ravel())
    population = Population.from_outcomes(Groups.of((cells // 2)[:, None], [{"feature": 0}]), cells % 2 == 1)
    evaluator = CandidateEvaluator(Goal.from_parameters({"confidence": 0.5}), population)
    scores = Scores(
        compute_log_odds(joint[:, 1::2].sum(axis=1)), joint, GroupClasses.from_population(population)
    )
    candidates, _ = measure_rules(evaluator, scores, rules.ParityRule.propose_rules(evaluator, scores))

    by_outcome, by_group = (counts.reshape(-1, 3, 2).sum(axis=axis) for axis in (1, 2))
    rates = (by_group / by_group.sum(axis=0)).T
    inequalities = [0.8 * rates[j] - rates[i] for i in range(3) for j in range(3) if i != j]
    losses = (by_outcome / by_outcome.sum(axis=0)) @ [0.5, -0.5]
    optimum = 0.5 - linprog(losses, inequalities, np.zeros(6), bounds=(0, 1)).fun
    performance = candidates["performance"]
    assert performance.max() > optimum + 0.01  # the constraint binds
    assert optimum - 0.004 < performance[candidates["fairness"] >= 0.8].max() <= optimum + 1e-9


def test_parity_rule_does_not_depend_on_the_scale_of_raw_scores():
    rng = np.random.default_rng(0)
    membership = rng.dirichlet([1, 1], 2000)
    group = rng.random(2000) < membership[:, 1]
    log_odds = rng.normal(size=2000) - membership[:, 1]
    is_favorable = log_odds + rng.logistic(size=2000) > 0
    population = Population.from_outcomes(Groups.of(group[:, None], [{"feature": 0}]), is_favorable)
    evaluator = CandidateEvaluator(Goal.from_parameters(), population)
    scores = combine_scores(log_odds, membership, GroupClasses.from_population(population))
    rescaled_scores = replace(scores, log_odds=600 + 40 * log_odds)
    expected = rules.ParityRule.propose_rules(evaluator, scores)
    assert len(expected) > 1
    assert rules.ParityRule.propose_rules(evaluator, rescaled_scores) == expected


@pytest.fixture
def restore_registries():
    choices = schemas.get_parameter_schemas("goal")["constraint"]["enum"]
    snapshot = list(choices), dict(constraints.CONSTRAINTS), dict(rules.RULES)
    yield
    choices[:] = snapshot[0]
    for registry, entries in (constraints.CONSTRAINTS, snapshot[1]), (rules.RULES, snapshot[2]):
        registry.clear()
        registry.update(entries)


@pytest.mark.parametrize(
    ("registry", "name"), [(rules.RULES, "threshold"), (constraints.CONSTRAINTS, "disparate_impact")]
)
def test_subclass_cannot_replace_a_built_in_class(restore_registries, registry, name):
    built_in = registry[name]
    with pytest.raises(TypeError, match=name):
        type("Subclass", (built_in,), {"name": name})
    assert registry[name] is built_in


def test_rule_subclass_cannot_inherit_its_name(restore_registries):
    with pytest.raises(TypeError, match="parity"):
        type("Subclass", (rules.ParityRule,), {})
    assert rules.RULES["parity"] is rules.ParityRule


def test_constraint_subclass_works_in_estimators_and_audits(restore_registries, applicants, by_group):
    class PredictiveEquality(constraints.GapConstraint):
        name, rates = "predictive_equality", ("false_positive_rate",)
        condition = "whose true outcome is unfavorable"

    goal = {"constraint": "predictive_equality", "tolerance": 0.05}
    (X, y), (X_test, y_test) = applicants(6000), applicants(30_000, seed=1)
    for estimator_class in OrbisSearch, FairDecisionClassifier:
        model = estimator_class(**by_group, **goal, random_state=0).fit(X, y)
        decisions = model.predict(X_test)
        gap = np.ptp([decisions[(y_test == 0) & (X_test.group == group)].mean() for group in "AB"])
        assert model.verdict_ == "met" and gap < 0.05
        assert audit(X_test, y_test, decisions, **by_group, **goal).worst_pair.estimate == pytest.approx(gap)


def test_fair_decision_classifier_tries_a_rule_subclass(restore_registries):
    class BandRule(rules.Rule):
        """Favors the scores near 0."""

        name = "middle"
        radius: float = 0.0

        @classmethod
        def propose_rules(cls, evaluator, scores, is_monotone=False):
            return [] if is_monotone else [cls()]

        def score(self, scores):
            return self.radius - np.abs(scores.log_odds)

        def shift_threshold(self, threshold):
            return type(self)(self.radius - float(threshold))

    class FirstColumn:
        def decision_function(self, X):
            return X[:, 0]

    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=2000), rng.integers(2, size=2000)])
    y = (np.abs(X[:, 0]) < 0.5) * 1
    info = {"favorable_labels": [1], "protected_attributes": [{"feature": 1}]}
    model = FairDecisionClassifier(FirstColumn(), **info, cv="prefit", random_state=0).fit(X, y)
    assert isinstance(model.decision_rule_, BandRule) and model.verdict_ == "met"
    assert (model.predict(X) == y).mean() > 0.85
    assert rules.Rule.from_json(model.decision_rule_.to_json()) == model.decision_rule_
    sorted_probabilities = model.predict_proba(X)[np.argsort(model.decision_function(X)), 1]
    assert (np.diff(sorted_probabilities) >= 0).all()
