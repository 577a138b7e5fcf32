import pytest
from hyperopt import Trials, rand, space_eval
from hyperopt.base import spec_from_misc
from lale.lib.sklearn import AdaBoostClassifier, DecisionTreeClassifier, KNeighborsClassifier
from sklearn.linear_model import LogisticRegression

from lale_orbis import MLP, BaggingOrbisClassifier, Boosting, LinearSVM, Logistic, Orbis, Prepare
from lale_orbis.search.space import SearchSpace, find_nearest_point, list_labels
from lale_orbis.utils.schemas import get_parameter_defaults

LEVELS = {"imbalance_repair_level": 0.25, "bias_repair_level": 2.5}


def draw_random_points(space, count):
    domain = space.domain
    return [spec_from_misc(trial["misc"]) for trial in rand.suggest(range(count), domain, Trials(), seed=0)]


def list_learner_names(space, points):
    return [space.decode_learner(point).name for point in points]


def test_default_space_starts_at_each_pipelines_defaults():
    space = SearchSpace(None, None)
    linear, trees = map(space.decode_learner, space.start_points)
    assert (linear.name, linear.hyperparameters) == ("Logistic", {"Prepare.form": "linear"})
    assert (trees.name, trees.hyperparameters) == ("Boosting", {"Prepare.form": "trees"})
    assert get_parameter_defaults("logistic").items() <= linear.steps[-1][1].get_params().items()
    assert space.decode_repair(space.start_points[0]) == ("none", {})


def test_default_spaces_share_what_is_compiled_but_no_learner():
    one, other = SearchSpace(None, None), SearchSpace(None, None)
    assert one.domain is other.domain
    assert (
        one.decode_learner(one.start_points[0]).operator
        is not other.decode_learner(other.start_points[0]).operator
    )


def test_start_point_encodes_the_defaults():
    space = SearchSpace(Prepare >> Logistic, None)
    (start,) = space.start_points
    as_numbers = {label: value for label, value in start.items() if label in list_labels(space.domain.expr)}
    assert (
        pytest.approx(get_parameter_defaults("logistic")["C"])
        == space.decode_learner(as_numbers).steps[-1][1].C
    )


def test_start_points_cover_every_option_of_nested_choices():
    space = SearchSpace((Prepare >> (Logistic | LinearSVM | MLP)) | (Prepare(form="trees") >> Boosting), None)
    assert list_learner_names(space, space.start_points) == ["Logistic", "LinearSVM", "MLP", "Boosting"]


def test_choice_inside_a_hyperparameter_is_covered_too():
    space = SearchSpace(AdaBoostClassifier(estimator=DecisionTreeClassifier | Logistic), None)
    inner = [space.decode_learner(point).steps[-1][1].estimator for point in space.start_points]
    assert [type(each).__name__ for each in inner] == ["DecisionTreeClassifier", "LogisticClassifier"]


@pytest.mark.parametrize("learner", [None, Prepare >> (Logistic | DecisionTreeClassifier | MLP)])
def test_inverting_the_value_of_a_random_point_gives_that_value_again(learner):
    space = SearchSpace(learner, ["weight", "parity", "undersample"])
    for point in draw_random_points(space, 25):
        value = space_eval(space.domain.expr, point)
        assert space_eval(space.domain.expr, find_nearest_point(space.domain.expr, value)) == value


@pytest.mark.parametrize("repair", ["weight", "smote", "crossover", "undersample"])
def test_replacing_the_repair_preserves_the_learner(repair):
    space = SearchSpace(None, ["parity", repair])
    for point in draw_random_points(space, 5):
        repaired = space.replace_repair(point, repair, **LEVELS)
        assert space.drop_repair(repaired) == space.drop_repair(point)
        assert space.decode_repair(repaired) == (repair, LEVELS)


def test_levels_stay_within_the_range_that_is_searched():
    space = SearchSpace(None, ["weight"])
    point = space.replace_repair(
        space.start_points[0], "weight", imbalance_repair_level=-1, bias_repair_level=99
    )
    assert space.decode_repair(point)[1] == {"imbalance_repair_level": 0, "bias_repair_level": 5}


def test_of_the_repair_only_the_two_levels_are_tuned():
    space = SearchSpace(LogisticRegression(), ["weight", "undersample"])
    repairs = [space.decode_repair(point) for point in draw_random_points(space, 30)]
    assert {repair for repair, _ in repairs} == {"none", "weight", "undersample"}
    levels = [values for repair, values in repairs if repair != "none"]
    assert all(set(each) == set(LEVELS) for each in levels)
    assert len({each["bias_repair_level"] for each in levels}) == len(levels)


def test_given_hyperparameters_and_plain_estimators_are_not_tuned():
    space = SearchSpace(Prepare >> (Logistic(C=3.0) | LogisticRegression(C=7.0)), None)
    assert {space.decode_learner(point).steps[-1][1].C for point in draw_random_points(space, 10)} == {
        3.0,
        7.0,
    }


def test_learner_without_sample_weight_supports_oversampling():
    space = SearchSpace(Prepare >> (Logistic | KNeighborsClassifier), None)
    assert all(space.decode_learner(point).supports_repair("smote") for point in space.start_points)
    assert "smote" in space.repairs
    assert [space.decode_learner(point).supports_repair("weight") for point in space.start_points] == [
        True,
        False,
    ]
    assert not {"crossover", "undersample"} & set(SearchSpace(None, None).repairs)


@pytest.mark.parametrize("operator", [Orbis, BaggingOrbisClassifier], ids=["Orbis", "Bagging"])
def test_learner_that_repairs_itself_is_rejected(operator, loan_table):
    with pytest.raises(ValueError, match="estimator"):
        SearchSpace(Prepare >> operator(**loan_table[2]), None)
