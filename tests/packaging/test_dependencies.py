"""Behavior that the package relies on in its dependencies."""

import warnings
import zipfile

import xlsxwriter
from lightgbm import LGBMClassifier
from sklearn.pipeline import make_pipeline

from lale_orbis import OrbisClassifier, OrbisSearch, load, save
from lale_orbis.learners import TablePreparation


def test_xlsxwriter_escapes_markup_in_strings(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx", {"constant_memory": True}) as workbook:
        workbook.add_worksheet().write_string(0, 0, "<r></r></is><f>1+1</f><is><r></r>")
    assert b"<f>" not in zipfile.ZipFile(tmp_path / "book.xlsx").read("xl/worksheets/sheet1.xml")


def test_lightgbm_predicts_without_a_warning(loan_table):
    X, y, info = loan_table
    learner = make_pipeline(TablePreparation(), LGBMClassifier(n_estimators=3, verbose=-1))
    model = OrbisClassifier(learner, **info, random_state=0).fit(X, y)
    with warnings.catch_warnings(action="error"):
        assert len(model.predict(X)) == len(X)


def test_default_search_predicts_the_same_after_loading(loan_table, tmp_path):
    X, y, info = loan_table
    search = OrbisSearch(**info, max_evals=4, n_jobs=1, random_state=0).fit(X, y)
    save(search, tmp_path / "model.skops")
    assert (load(tmp_path / "model.skops").predict(X) == search.predict(X)).all()
