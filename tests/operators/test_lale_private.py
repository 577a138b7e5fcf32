"""What operators/lale_private.py and learners/steps.py assume of Lale. A failure names what moved."""

from inspect import signature

import lale.helpers
import lale.operators
import pytest
from hyperopt import pyll
from lale.lib.lale import ConcatFeatures, NoOp, Project
from lale.pretty_print import hyperparams_to_string
from lale.util.Visitor import accept
from sklearn.tree import DecisionTreeClassifier

from lale_orbis import Boosting, Logistic, Prepare
from lale_orbis.learners.logistic import LogisticClassifier
from lale_orbis.operators import lale_private


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("__init__", "_lale_name _lale_impl _lale_schemas _lale_frozen_hyperparameters hp"),
        ("_configure", "args kwargs"),
        ("_validate_hyperparams", "hp_explicit hp_all hp_schema class_"),
        ("_hyperparam_schema_with_hyperparams", "data_schema"),
        ("_with_params", "try_mutate impl_params"),
        ("_clone_impl", ""),
        ("_impl_instance", ""),
        ("reduced_hyperparams", ""),
    ],
)
def test_overridden_methods_keep_their_signatures(method, arguments):
    actual = list(signature(getattr(lale.operators.TrainableIndividualOp, method)).parameters)[1:]
    assert [name for name in actual if name != "_lale_trained"] == arguments.split()


def test_visitors_dispatch_on_class_name():
    class Visitor:
        def __getattr__(self, name):
            return lambda _: name

    fixed_step = lale_private.freeze_sklearn_steps(Prepare >> DecisionTreeClassifier()).steps_list()[1]
    assert accept(Logistic, Visitor()) == "visitPlannedIndividualOp"
    assert accept(Logistic(), Visitor()) == accept(fixed_step, Visitor()) == "visitTrainableIndividualOp"


def test_schemas_are_found_under_lale_lib():
    assert lale.operators.get_lib_schemas(Logistic.impl_class) is Logistic._schemas


def test_operator_exposes_its_wrapped_model():
    assert type(Logistic().impl) is LogisticClassifier


def test_estimator_in_a_pipeline_has_frozen_parameters():
    tree = DecisionTreeClassifier()
    step = (Prepare >> tree).steps_list()[1]
    assert step.impl is tree
    assert set(step.frozen_hyperparams()) == set(tree.get_params())


@pytest.mark.parametrize("operator", [NoOp, Project, ConcatFeatures], ids=lambda operator: operator.name())
def test_lale_steps_keep_their_class_names(operator):
    assert operator.class_name().endswith(f"._{operator.name()}Impl")


def test_dict_keys_are_printed_by_format_between_single_quotes():
    assert hyperparams_to_string({"by_name": {"it's": 1}}) == "by_name={'it's': 1}"


def test_compiled_space_has_only_invertible_nodes():
    expression = pyll.as_apply(lale_private.build_hyperopt_space(Prepare >> (Logistic | Boosting)))
    structure = {"literal", "hyperopt_param", "switch", "pos_args", "dict", "getitem", "float", "int"}
    distributions = {"randint", "uniform", "quniform", "loguniform", "qloguniform"}
    assert {node.name for node in pyll.dfs(expression)} <= structure | distributions


def test_search_point_is_a_list_for_pipelines_and_a_dict_for_choices():
    pipeline = lale_private.instantiate_operator(Prepare >> (Boosting | Logistic), [{}, {"1": {"C": 2.0}}])
    assert pipeline.steps_list()[1].hyperparams() == {"C": 2.0}
