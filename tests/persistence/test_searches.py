"""Third-party learners work in a search, a model file and a prediction."""

import os
import subprocess
import sys
import zipfile

import pytest

SEARCHES = """
import resource, sys, warnings
resource.setrlimit(resource.RLIMIT_AS, (4 * 1024**3, 4 * 1024**3))

from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from xgboost import XGBClassifier
from lale_orbis import OrbisSearch, Prepare, datasets, load, save

warnings.filterwarnings("ignore", "This model file may describe|No useful|Verdict")
X, y, info = datasets.make_loans(800)
X = X[["sex", "income", "amount", "years_of_credit", "region"]].dropna()
info["protected_attributes"] = info["protected_attributes"][:1]
quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
learners = {
    "XGBClassifier": Prepare >> XGBClassifier(n_estimators=10, n_jobs=1),
    "LGBMClassifier": Prepare >> LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1),
    "HistGradientBoostingClassifier": Prepare >> HistGradientBoostingClassifier(max_iter=10),
    "RandomForestClassifier": Prepare >> RandomForestClassifier(10),
    "CatBoostClassifier": CatBoostClassifier(iterations=10, cat_features=["region"], **quiet),
}
for name, learner in learners.items():
    search = OrbisSearch(learner, **info, max_evals=3, n_jobs=1, random_state=0).fit(X, y[X.index])
    assert "failed" not in set(search.trials_.status), search.trials_
    save(search, name)
    assert (load(name).decision_function(X) == search.decision_function(X)).all()
    assert (load(name).predict(X) == search.predict(X)).all()
    print(name)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_five_common_learners_pass_quietly_under_4_gb(tmp_path):
    one_thread = dict.fromkeys(
        ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"
    )  # each reserves address space
    run = subprocess.run(
        [sys.executable, "-c", SEARCHES],
        cwd=tmp_path,
        env=os.environ | one_thread,
        capture_output=True,
        text=True,
    )
    assert (run.stderr, run.returncode) == ("", 0)
    assert len(run.stdout.split()) == 5
    for file in tmp_path.iterdir():
        assert file.name.encode() in zipfile.ZipFile(file).read("schema.json")
