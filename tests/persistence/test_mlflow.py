"""Logging, loading and serving, with MLflow's own file store and scoring server."""

import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import uvicorn

import lale_orbis
from lale_orbis import OrbisClassifier, OrbisSearch, PrivacyWarning, log_model, save
from lale_orbis.datasets import make_loans

X, y, INFO = make_loans(600)
INFO["protected_attributes"] = INFO["protected_attributes"][:1]
REQUIREMENTS = {"pip_requirements": ["numpy"]}  # Inferring them would start a second interpreter.


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    environment = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path_factory.mktemp("mlflow") / "runs").as_uri(),
    }
    with patch.dict(os.environ, environment):
        import mlflow.pyfunc.scoring_server

        yield mlflow


@pytest.fixture(scope="module")
def classifier():
    return OrbisClassifier(**INFO, random_state=0).fit(X, y)


@pytest.fixture(scope="module")
def post_json(mlflow, classifier):
    model = mlflow.pyfunc.load_model(log_model(classifier, **REQUIREMENTS).model_uri)
    server = uvicorn.Server(uvicorn.Config(mlflow.pyfunc.scoring_server.init(model), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/invocations"

        def post_json(payload):
            request = Request(url, json.dumps(payload).encode(), {"Content-Type": "application/json"})
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                return json.load(response)["predictions"]

        executor.submit(server.run, [listener])
        yield post_json
        server.should_exit = True


@pytest.mark.filterwarnings("ignore:No useful", "ignore:Verdict")
@pytest.mark.parametrize("is_search", [False, True])
def test_logged_model_is_the_model_file(is_search, mlflow, classifier, path):
    model = OrbisSearch(**INFO, max_evals=1, n_jobs=1, random_state=0).fit(X, y) if is_search else classifier
    uri = log_model(model, **REQUIREMENTS).model_uri
    directory = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(path.parent / "download")))
    save(model, path)
    binary_files = [file for file in directory.rglob("*.*") if file.suffix not in (".yaml", ".txt")]
    assert [file.read_bytes() for file in binary_files] == [path.read_bytes()]

    loaded = mlflow.pyfunc.load_model(uri)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    np.testing.assert_array_equal(loaded.get_raw_model().predict_score(X), model.predict_score(X))
    probabilities = mlflow.pyfunc.load_model(uri, model_config={"method": "predict_proba"}).predict(X)
    np.testing.assert_array_equal(probabilities, model.predict_proba(X))


@pytest.mark.parametrize("key", ["dataframe_records", "inputs", "instances"])
@pytest.mark.parametrize("empty_value", [None, ""])
def test_server_decides_json_records_with_an_empty_field(key, empty_value, post_json, classifier):
    rows = X[classifier.features_][:30]
    rows = rows.assign(income=rows.income.mask(rows.index % 2 == 0))
    records = json.loads(rows.to_json(orient="records", date_format="iso"))
    for record in records[::2]:
        record["income"] = empty_value
    expected = classifier.predict(rows).tolist()
    assert len(set(expected)) == 2
    assert post_json({key: records}) == expected
    assert post_json({key: records[:1]}) == expected[:1]


def test_requirements_name_this_release_and_example_rows_warn(mlflow, classifier):
    with patch.object(mlflow.pyfunc, "log_model") as log, pytest.warns(PrivacyWarning, match="input_example"):
        log_model(classifier, input_example=X[:1], extra_pip_requirements=["shap"])
    requirements = log.call_args.kwargs["extra_pip_requirements"]
    assert [requirement.partition("==")[0] for requirement in requirements] == ["lale-orbis", "shap"]


def test_unknown_method_is_rejected(mlflow, classifier):
    with pytest.raises(ValueError, match=r"method .*'fit'"):
        log_model(classifier, method="fit")


def test_documented_example_runs(mlflow, classifier):
    page = (Path(__file__).parents[2] / "docs" / "model-files.md").read_text(encoding="utf-8")
    namespace = {"lale_orbis": lale_orbis, "model": classifier, "X": X}
    with patch.object(mlflow.models, "infer_pip_requirements", return_value=[]):
        exec(re.search(r"```py\n(.*?)```", page, flags=re.DOTALL)[1], namespace)
    np.testing.assert_array_equal(namespace["decisions"], classifier.predict(X))
