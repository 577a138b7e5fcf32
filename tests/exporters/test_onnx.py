import json
import locale
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC
from xgboost import XGBClassifier

import lale_orbis
from lale_orbis import (
    FairDecisionClassifier,
    OrbisClassifier,
    ParityClassifier,
    export,
    load,
    save,
)
from lale_orbis.cli import main
from lale_orbis.exporters import onnx_model
from lale_orbis.exporters.onnx_graph import DOUBLE, GraphBuilder
from lale_orbis.exporters.onnx_parsing import parse_bands, parse_dates, parse_decimals
from lale_orbis.learners import TablePreparation, make_learner
from lale_orbis.learners.averages import AverageClassifier
from lale_orbis.learners.parsing import parse_band
from lale_orbis.utils.columns import convert_to_floats, normalize_category

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SAVED = Path(__file__).parents[1] / "files" / "saved"


def run_onnx(path, X):
    """Run the model, using only its declared input types."""
    session, feeds = onnxruntime.InferenceSession(path), {}
    for declared in session.get_inputs():
        cells = X[declared.name]
        is_text = declared.type == "tensor(string)"
        values = np.array(list(map(str, cells)), dtype=object) if is_text else cells.to_numpy(float)
        feeds[declared.name] = values.reshape(-1, 1)
    return session.run(["score", "favorable"], feeds)


def assert_export_matches(model, X, path, tolerance=1e-4):
    export(model, path)
    X = X.assign(town=X.town.fillna("")) if "town" in X else X  # "None" is a town
    score, favorable = run_onnx(path, X)
    assert score == pytest.approx(model.predict_score(X), abs=tolerance)
    assert (favorable == (model.predict(X) == "approved")).all()
    assert 0 < favorable.mean() < 1
    assert {opset.domain for opset in onnx.load(path).opset_import} == {"", "ai.onnx.ml"}


def make_native_pipeline(name, form="trees"):
    if name == "average":
        return AverageClassifier(
            [make_native_pipeline("logistic"), make_native_pipeline("boosting")], [0.3, 0.7]
        )
    options = {"n_estimators": 20} if name == "boosting" else {}
    return make_pipeline(TablePreparation(form=form), make_learner(name, **options))


@pytest.fixture(scope="module")
def logistic(applicants):
    X, y, info = applicants
    return OrbisClassifier(
        make_native_pipeline("logistic"), **info, method="weight", decision_threshold=0.3
    ).fit(X, y)


@pytest.mark.parametrize("label_count", [2, 3])
@pytest.mark.parametrize(
    ("kind", "learner", "options"),
    [
        (OrbisClassifier, make_native_pipeline("logistic"), {"method": "weight", "decision_threshold": -0.2}),
        (OrbisClassifier, make_native_pipeline("boosting"), {"method": "weight"}),
        (OrbisClassifier, make_native_pipeline("average"), {"method": "weight", "decision_threshold": 0.4}),
        (OrbisClassifier, make_native_pipeline("logistic"), {"method": "relabel"}),
        (OrbisClassifier, make_native_pipeline("boosting"), {"method": "relabel"}),
        (OrbisClassifier, make_native_pipeline("average"), {"method": "relabel", "decision_threshold": 0.4}),
        (OrbisClassifier, make_native_pipeline("logistic", "onehot"), {"method": "weight"}),
        (OrbisClassifier, make_native_pipeline("boosting", "onehot"), {"method": "weight"}),
        (OrbisClassifier, make_pipeline(TablePreparation(), LinearSVC()), {"method": "weight"}),
        (ParityClassifier, make_native_pipeline("boosting"), {}),
        (
            ParityClassifier,
            make_native_pipeline("average"),
            {"group_estimator": make_native_pipeline("logistic")},
        ),
        (FairDecisionClassifier, make_native_pipeline("logistic"), {}),
    ],
)
def test_native_learners_export_identical_scores(
    kind, learner, options, label_count, applicants, new_rows, tmp_path
):
    X, y, info = applicants
    y = y.mask((y == "denied") & X.owns, "withdrawn") if label_count == 3 else y
    assert_export_matches(kind(learner, **info, **options).fit(X, y), new_rows, tmp_path / "model.onnx")


def test_parity_rule_with_monotone_columns(applicants, new_rows, tmp_path):
    X, y, info = applicants
    model = ParityClassifier(make_native_pipeline("average"), **info, monotonic_cst={"income": 1}).fit(X, y)
    assert_export_matches(model, new_rows, tmp_path / "model.onnx")


def test_prefit_model_keeps_its_protected_column_constant(applicants, new_rows, tmp_path):
    X, y, info = applicants
    model = FairDecisionClassifier(make_native_pipeline("logistic").fit(X, y), **info, cv="prefit").fit(X, y)
    assert_export_matches(model, new_rows.dropna(subset="branch"), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("form", "steps"),
    [
        ("onehot", [StandardScaler(), LogisticRegression()]),
        ("onehot", [LinearDiscriminantAnalysis()]),
        ("onehot", [GradientBoostingClassifier(n_estimators=5)]),
        ("onehot", [RandomForestClassifier(10)]),
        ("onehot", [HistGradientBoostingClassifier(max_iter=10)]),
        ("onehot", [LGBMClassifier(n_estimators=10, verbose=-1)]),
        ("trees", [LGBMClassifier(n_estimators=10, verbose=-1)]),
        ("onehot", [AverageClassifier([make_learner("logistic"), RandomForestClassifier(3)])]),
        ("onehot", [XGBClassifier(n_estimators=10)]),
        ("onehot", [CatBoostClassifier(10, verbose=0, allow_writing_files=False)]),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value[-1]).__name__,
)
def test_third_party_learners_after_prepare(form, steps, applicants, new_rows, tmp_path):
    X, y, info = applicants
    model = OrbisClassifier(
        make_pipeline(TablePreparation(form=form), *steps),
        **info,
        imbalance_repair_level=0,
        bias_repair_level=0,
        method="crossover",
    )
    assert_export_matches(model.fit(X, y), new_rows, tmp_path / "model.onnx", tolerance=1e-2)


@pytest.mark.parametrize("file", sorted(SAVED.glob("format-1-*.skops")), ids=lambda file: file.stem)
def test_format_1_files_export_their_recorded_decisions(file, tmp_path):
    rows = pd.read_csv(SAVED / "rows.csv")
    assert main(["export", str(file), "--out", str(tmp_path / "model.onnx")]) == 0
    favorable = run_onnx(tmp_path / "model.onnx", rows)[1]
    assert favorable.tolist() == (rows[file.stem.removeprefix("format-1-")] == "approved").tolist()


def test_array_inputs_are_named_by_index(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"sex": rng.integers(2, size=400), "code": rng.integers(4, size=400), "x": rng.random(400)}
    )
    y = X.x + X.code % 2 + rng.random(400) > 1.5
    info = {
        "favorable_labels": [False],
        "protected_attributes": [{"feature": 0}],
        "categorical_features": [1],
    }
    model = OrbisClassifier(make_native_pipeline("logistic"), **info, method="weight").fit(X.to_numpy(), y)
    export(model, tmp_path / "model.onnx", X=X.to_numpy())
    favorable = run_onnx(tmp_path / "model.onnx", X.set_axis(["0", "1", "2"], axis=1))[1]
    assert (favorable == ~model.predict(X.to_numpy()).astype(bool)).all()


def test_single_row_of_missing_values(logistic, new_rows, tmp_path):
    export(logistic, tmp_path / "model.onnx")
    row = new_rows[:1].astype(object).map(lambda cell: np.nan)
    blank = row.assign(**dict.fromkeys(row.columns.drop(["income", "months late"]), ""))
    for cells in row, blank:
        assert run_onnx(tmp_path / "model.onnx", cells)[0] == pytest.approx(logistic.predict_score(row))


def compile_parser(parse):
    graph, describe = GraphBuilder(["text"]), onnx.helper.make_tensor_value_info
    output = describe(parse(graph), DOUBLE, None)
    model = graph.build_model([describe("text", onnx.TensorProto.STRING, [None, 1])], [output])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda texts: session.run(None, {"text": np.array(texts, dtype=object)[:, None]})[0].ravel()


def test_bands_are_parsed_as_in_python():
    texts = [
        "",
        "Exempt",
        "42",
        "042",
        "<20%",
        "20%-<30%",
        "[70-80)",
        "(0, 5]",
        "60+",
        "30-20",
        "0",
        "<0",
        "> 0",
    ]
    texts += [
        "$1,000,000 to $2,500,000",
        "Under 5 Years",
        "10+ years",
        "3 or more",
        "≥7.5",
        "1\u20132",
        "5€-9€",
    ]
    texts += [
        "less than 1 year",
        "up to£5",
        "18to24months",
        "65 and older",
        " over 3 ",
        "1,000, 2,000",
        "9 m",
    ]
    numbers = compile_parser(lambda graph: parse_bands(graph, "text", 1, []))(texts)
    expected = [parse_band(normalize_category(text)) for text in texts]
    np.testing.assert_array_equal(np.where(np.isfinite(numbers), numbers, np.nan), expected)


def test_dates_are_parsed_as_in_python():
    seconds = compile_parser(lambda graph: parse_dates(graph, "text", [True]))

    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(st.datetimes(), st.sampled_from("T "), st.sampled_from(["", "Z", "+05:30", "-08:00"]))
    def check_agreement(moment, separator, zone):
        texts = [moment.date().isoformat(), moment.isoformat(separator) + zone]
        expected = [pd.Timestamp(text).timestamp() for text in texts]
        assert seconds(texts) == pytest.approx(expected, rel=0, abs=1e-3)

    check_agreement()
    np.testing.assert_array_equal(seconds(["", "NaT", "3600.0"]), [np.nan, np.nan, 3600])
    with pytest.raises(Exception, match="2024-05-31"):
        seconds(["31/05/2024"])


def test_graph_rejects_the_same_dates_as_predict():
    seconds = compile_parser(lambda graph: parse_dates(graph, "text", [False]))
    texts = [f"{year}-02-29" for year in (1900, 1996, 2000, 2010, 2012, 2023, 2024, 2100)]
    texts += [f"2023-{month:02}-{day:02}" for month in range(14) for day in (0, 28, 29, 30, 31, 32)]
    clocks = "23:59:59.5", "24:00", "12:60", "12:00:60", "12:00+23:59", "12:00+24:00", "12:00+01:60"
    for text in [*texts, *(f"2023-01-01T{clock}" for clock in clocks), "45658.0"]:
        try:
            expected = convert_to_floats(pd.Series([text]), "date")
        except ValueError:
            with pytest.raises(Exception, match="2024-05-31"):
                seconds([text])
        else:
            assert seconds([text]) == expected


@pytest.fixture
def decimal_comma_locale(tmp_path, monkeypatch):
    command = ["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE"]
    if not shutil.which("localedef") or subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("localedef cannot build de_DE")
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    original_locale = locale.setlocale(locale.LC_NUMERIC)
    locale.setlocale(locale.LC_NUMERIC, "de_DE")
    yield
    locale.setlocale(locale.LC_NUMERIC, original_locale)


def test_parsing_is_independent_of_the_decimal_mark(decimal_comma_locale):
    bands = compile_parser(lambda graph: parse_bands(graph, "text", 1, []))
    assert bands(["0.5 - 0.75", "1,000"]).tolist() == [0.625, 1000]
    seconds = compile_parser(lambda graph: parse_dates(graph, "text", [True]))
    assert seconds(["1970-01-01T00:00:01.25", "-0.5", "1.5e3"]).tolist() == [1.25, -0.5, 1500]


def test_decimals_are_parsed_exactly():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=500) * 10.0 ** rng.integers(-20, 20, 500)
    texts = [*map(repr, numbers.tolist()), "7", "7.", ".5", "+0.999", "0.000"]
    assert compile_parser(lambda graph: parse_decimals(graph, "text"))(texts).tolist() == list(
        map(float, texts)
    )


def test_any_column_name_is_supported_and_rare_values_are_omitted(applicants, tmp_path):
    X, y, info = applicants
    X = X.rename(columns={"income": "score", "town": "_0_constant", "owns": '"}\n'})
    X.loc[:3, "postcode"] = "Lonely Lane"
    model = OrbisClassifier(make_native_pipeline("logistic"), **info, method="weight").fit(X, y)
    export(model, tmp_path / "model.onnx", X=X)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    assert [column["name"] for column in columns] == model.features_
    assert [item.name for item in session.get_inputs()] == ["score_input", *model.features_[1:]]
    assert [column["kind"] for column in columns[:5]] == ["number", "number", "band", "category", "date"]
    assert b"lonely" not in (tmp_path / "model.onnx").read_bytes().lower()


def test_mismatching_export_is_not_written(logistic, tmp_path, monkeypatch):
    scores = onnx_model._build_scores
    monkeypatch.setattr(
        onnx_model, "_build_scores", lambda model, table: table.graph.add_op("Add", scores(model, table), 0.1)
    )
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ValueError, match=r"LogisticClassifier.*probe rows"):
        export(logistic, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    ("steps", "class_name"),
    [
        ([TablePreparation(), KNeighborsClassifier()], "KNeighborsClassifier"),
        ([TablePreparation(), FunctionTransformer(np.tanh), LogisticRegression()], "FunctionTransformer"),
        ([StandardScaler(), LogisticRegression()], "StandardScaler"),
    ],
)
def test_unsupported_step_is_named_in_the_error(steps, class_name, applicants, tmp_path):
    X, y, info = applicants
    info = info | {"keep_features": None, "categorical_features": None}
    model = OrbisClassifier(make_pipeline(*steps), **info).fit(X[["sex", "branch"]][:300], y[:300])
    with pytest.raises(ValueError, match=class_name):
        export(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_small_leaves_emit_a_privacy_warning(applicants, tmp_path):
    X, y, info = applicants
    learner = make_pipeline(TablePreparation(), RandomForestClassifier(2))
    model = OrbisClassifier(learner, **info, method="weight").fit(X[:300], y[:300])
    with pytest.warns(lale_orbis.PrivacyWarning, match="min_samples_leaf"):
        export(model, tmp_path / "model.onnx")


def test_invalid_calls_are_rejected(logistic, applicants, tmp_path, monkeypatch):
    with pytest.raises(NotFittedError):
        export(OrbisClassifier(**applicants[2]), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match=r"model\.pmml.*\.onnx"):
        export(logistic, tmp_path / "model.pmml")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"lale-orbis\[onnx\]"):
        export(logistic, tmp_path / "model.onnx")


def test_node_count_is_independent_of_column_count(tmp_path):
    def count_nodes(column_count):
        numbers = pd.DataFrame(np.random.default_rng(0).integers(3, size=(300, column_count))).add_prefix("n")
        X = numbers.join(numbers.map("abc".__getitem__).add_prefix("c")).assign(sex=["f", "m"] * 150)
        y = X.n0 + np.random.default_rng(1).normal(size=300) > 1  # Without noise, n0 is hidden as a leak.
        info = {"favorable_labels": [True], "protected_attributes": [{"feature": "sex"}]}
        export(
            OrbisClassifier(make_native_pipeline("average"), **info, method="weight").fit(X, y),
            tmp_path / "m.onnx",
        )
        return len(onnx.load(tmp_path / "m.onnx").graph.node)

    assert count_nodes(2) == count_nodes(20) < 25


def test_command_requires_overwrite_flag(logistic, new_rows, tmp_path, capsys):
    save(logistic, tmp_path / "model.skops")
    out = tmp_path / "model.onnx"
    out.write_text("earlier")
    command = ["export", str(tmp_path / "model.skops"), "--out", str(out)]
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert out.read_text() == "earlier"
    assert main([*command, "--overwrite"]) == 0
    rows = new_rows.dropna()
    assert run_onnx(out, rows)[0] == pytest.approx(load(tmp_path / "model.skops").predict_score(rows))
