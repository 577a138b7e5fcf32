import csv
import gzip
import hashlib
import json
import os
import re
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import ClassVar
from urllib.request import urlopen

import pandas as pd
import pytest

from lale_orbis import datasets
from lale_orbis.datasets import CATALOG

pytestmark = pytest.mark.filterwarnings("ignore:A network error occurred", "ignore:.future.no_silent")

DATA_DIRECTORY = os.environ.get("LALE_ORBIS_DATA")

TITANIC = """% A comment
@relation titanic
@attribute 'pclass' numeric
@attribute 'survived' {0,1}
@attribute 'name' string
@attribute 'sex' {'female','male'}
@attribute 'age' numeric
@attribute 'ticket' string
@attribute 'cabin' string
@attribute 'boat' string
@attribute 'body' numeric
@attribute 'home.dest' string
@data
1,1,"Doe, Miss. Ann","female",29,"24160","B5","C D",?,"St Louis, MO"
3, 0, 'O\\'Roe, Mr. Bo', male, ?, 'PC 1', ?, ?, 135, ?
"""


class PageHandler(BaseHTTPRequestHandler):
    """Serves `pages`. A path in `failing_paths` fails once."""

    pages: ClassVar[dict] = {}
    failing_paths: ClassVar[set] = set()

    def do_GET(self):
        if self.path in self.failing_paths or self.path not in self.pages:
            self.failing_paths.discard(self.path)
            return self.send_error(503)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.pages[self.path].encode())


def build_openml_pages(data_id, text):
    """Build OpenML's API responses for an ARFF file, and the file at the URL that they give."""
    kinds = {"{": "nominal", "s": "string"}
    features = [
        {
            "name": name,
            "index": index,
            "data_type": kinds.get(kind, "numeric"),
            "number_of_missing_values": "1",
        }
        | dict.fromkeys(["is_target", "is_ignore"], "false")
        | {"is_row_identifier": str(name == "ID").lower()}
        for index, (name, kind) in enumerate(re.findall(r"@attribute '?([^' ]+)'? (.)", text))
    ]
    description = {"id": data_id, "name": "table", "version": "1", "format": "ARFF", "status": "active"} | {
        "description": "",
        "url": f"https://openml.org/moved/{data_id}.arff",
        "md5_checksum": hashlib.md5(text.encode()).hexdigest(),
    }
    return {
        f"/api/v1/json/data/{data_id}": json.dumps({"data_set_description": description}),
        f"/api/v1/json/data/features/{data_id}": json.dumps({"data_features": {"feature": features}}),
        f"/api/v1/json/data/qualities/{data_id}": json.dumps({"data_qualities": {"quality": []}}),
        f"/moved/{data_id}.arff": text,
    }


@pytest.fixture
def publish_source(tmp_path, monkeypatch):
    """Return a function that serves a dataset from a local server, which receives all requests."""
    server = HTTPServer(("127.0.0.1", 0), PageHandler)
    base_url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(PageHandler, "pages", {})
    monkeypatch.delenv("LALE_ORBIS_DATA", raising=False)
    monkeypatch.setenv("LALE_ORBIS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(
        "sklearn.datasets._openml.urlopen", lambda request: urlopen(base_url + request.selector)
    )
    for name, entry in CATALOG.items():
        source = f"{base_url}/{name}.csv" if isinstance(entry.source, str) else entry.source
        monkeypatch.setitem(CATALOG, name, replace(entry, source=source))

    def publish_source(name, text, **changes):
        CATALOG[name] = replace(CATALOG[name], **changes)
        source = CATALOG[name].source
        PageHandler.pages |= (
            build_openml_pages(source, text) if isinstance(source, int) else {f"/{name}.csv": text}
        )

    yield publish_source
    server.shutdown()
    server.server_close()


def test_arff_is_downloaded_once_and_typed(publish_source):
    publish_source("titanic", TITANIC, row_count=2)
    datasets.load("titanic")
    PageHandler.pages.clear()
    X, y, _ = datasets.load("titanic", "paper")
    expected = {"pclass": [1, 3], "sex": ["female", "male"], "age": [29, None], "boat": ["C D", None]}
    pd.testing.assert_frame_equal(X, pd.DataFrame({**expected, "body": [None, 135]}))
    pd.testing.assert_series_equal(y, pd.Series([1, 0], name="survived"))


COMPAS = "two_year_recid,sex,race\n0,Male,Other\n1,Female,Other\n"


@pytest.mark.parametrize(("name", "text"), [("titanic", TITANIC), ("compas", COMPAS)], ids=["OpenML", "CSV"])
def test_download_is_retried(publish_source, name, text):
    publish_source(name, text, row_count=2, preprocess=None)
    PageHandler.failing_paths.update(PageHandler.pages)
    assert len(datasets.load(name)[0]) == 2
    assert not PageHandler.failing_paths


@pytest.mark.parametrize(
    ("name", "text", "invalid_text"),
    [
        ("titanic", TITANIC, TITANIC[: TITANIC.index("3, 0")]),
        ("compas", COMPAS, "<html>Down for maintenance</html>"),
    ],
    ids=["OpenML", "CSV"],
)
def test_invalid_download_is_not_cached(publish_source, name, text, invalid_text):
    publish_source(name, invalid_text, row_count=2, preprocess=None)
    with pytest.raises(ValueError, match=name):
        datasets.load(name)
    publish_source(name, text)
    assert len(datasets.load(name)[0]) == 2


@pytest.mark.parametrize("name", ["adult", "compas"])
def test_failed_download_names_data_variable(publish_source, name):
    with pytest.raises(OSError, match=f"{name}.*LALE_ORBIS_DATA"):
        datasets.load(name)


def test_meps_requires_local_file(publish_source):
    with pytest.raises(FileNotFoundError, match=r"meps19\.csv\.gz.*LALE_ORBIS_DATA"):
        datasets.load("meps19")


def test_missing_local_file_is_named(publish_source, tmp_path, monkeypatch):
    monkeypatch.setenv("LALE_ORBIS_DATA", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"adult\.csv\.gz"):
        datasets.load("adult")


ROW_COUNT = 1500


def convert_to_source_format(name):
    """Convert the local table's first rows to the source's format, with the source's extra columns."""
    with gzip.open(Path(DATA_DIRECTORY, f"{name}.csv.gz"), "rt", encoding="utf-8") as file:
        text = "".join(file.readlines()[: 1 + ROW_COUNT])
    if name.startswith("compas"):
        header, *lines = text.splitlines()
        return "\n".join([f"name,dob,{header}", *(f"jo doe,1970-01-01,{line}" for line in lines)])
    header, *rows = csv.reader(text.splitlines())
    if name == "speeddating":
        header, rows = ["has_null", "d_d_age", *header], [["0", "[4-6]", *row] for row in rows]
    lines = [f"@relation {name}"]
    for column, cells in zip(header, zip(*rows, strict=True), strict=True):
        values = sorted(set(cells) - {""})
        is_number = pd.to_numeric(pd.Series(values), errors="coerce").notna().all()
        kind = (
            "{" + ",".join(map(repr, values)) + "}" if len(values) < 8 else "real" if is_number else "string"
        )
        lines.append(f"@attribute {column} {kind}")
    return "\n".join(
        [*lines, "@data", *(",".join(repr(cell) if cell else "?" for cell in row) for row in rows)]
    )


@pytest.mark.skipif(not DATA_DIRECTORY, reason="LALE_ORBIS_DATA is not set")
@pytest.mark.parametrize("name", [name for name, entry in CATALOG.items() if entry.source])
def test_download_matches_local_file(publish_source, monkeypatch, tmp_path, name):
    publish_source(name, convert_to_source_format(name), row_count=min(ROW_COUNT, CATALOG[name].row_count))
    X, y, _ = datasets.load(name)
    with gzip.open(Path(DATA_DIRECTORY, f"{name}.csv.gz")) as file:
        (tmp_path / f"{name}.csv.gz").write_bytes(gzip.compress(b"".join(file.readlines()[: 1 + ROW_COUNT])))
    monkeypatch.setenv("LALE_ORBIS_DATA", str(tmp_path))
    local_X, local_y, _ = datasets.load(name)
    pd.testing.assert_frame_equal(X, local_X)
    pd.testing.assert_series_equal(y, local_y)
