"""Log a model file as an MLflow `python_function` model. MLflow imports this module to load it."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .. import __version__
from ..utils.schemas import convert_to_json
from . import load, save, unwrap_classifier
from .privacy import PrivacyWarning

_METHODS = ("predict", "predict_proba", "predict_score", "reasons")


def log_model(model: Any, name: str = "model", *, method: str = "predict", **options: Any) -> Any:
    """Log the file that `save` writes to MLflow, for `mlflow.pyfunc.load_model` and `mlflow models serve`.

    Parameters
    ----------
    model : estimator
        As in `save`.
    name : str, default="model"
        The name of the logged model.
    method : {"predict", "predict_proba", "predict_score", "reasons"}, default="predict"
        The classifier's method that MLflow calls. `load_model(uri, model_config={"method": ...})` changes it.
    **options
        Arguments of `mlflow.pyfunc.log_model`, such as `registered_model_name`.

    Returns
    -------
    mlflow.models.model.ModelInfo

    Examples
    --------
    >>> model_uri = log_model(search).model_uri  # doctest: +SKIP
    """
    import mlflow.pyfunc

    with TemporaryDirectory() as directory:
        save(model, path := Path(directory, "model.skops"))
        _Predictor(unwrap_classifier(model), method)  # Validates `method`.
        if options.get("input_example") is not None:
            warnings.warn("MLflow stores the rows of input_example. Use invented rows.", PrivacyWarning, 2)
        if not options.keys() & {"conda_env", "pip_requirements"}:
            requirements = options.get("extra_pip_requirements") or []
            if isinstance(requirements, str):  # The path of a requirements file.
                requirements = [f"-r {requirements}"]
            options["extra_pip_requirements"] = [f"lale-orbis=={__version__}", *requirements]
        return mlflow.pyfunc.log_model(
            name=name, loader_module=__name__, data_path=str(path), model_config={"method": method}, **options
        )


class _Predictor:
    """The interface that MLflow expects of a loaded model."""

    def __init__(self, classifier: Any, method: str) -> None:
        if method not in _METHODS or not hasattr(classifier, method):
            methods = [name for name in _METHODS if hasattr(classifier, name)]
            raise ValueError(f"method must be one of {methods} for this model, got {method!r}.")
        self.classifier, self.method = classifier, method

    def predict(self, model_input: Any, params: dict | None = None) -> Any:
        # The scoring server wraps each field of "inputs" in an array.
        if isinstance(model_input, list | dict):
            model_input = convert_to_json(model_input)
        return getattr(self.classifier, self.method)(model_input)

    def get_raw_model(self) -> Any:
        return self.classifier


def _load_pyfunc(path: str, model_config: dict) -> _Predictor:
    return _Predictor(load(path), model_config["method"])
