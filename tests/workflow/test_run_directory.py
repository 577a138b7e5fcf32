import json
import subprocess
import sys

import pandas as pd
import pytest

from lale_orbis.files.filesystem import write_atomically
from lale_orbis.utils.errors import ParameterError
from lale_orbis.workflow.run_directory import open_run_directory, read_unfinished_settings

TABLE = pd.DataFrame({"value": [1, 2, 3]})
FILE_NAMES = ("first.txt", "second.txt")


def open_run(directory, seed=0, overwrite=False):
    return open_run_directory(directory, FILE_NAMES, TABLE, {"seed": seed}, overwrite)


def write_files(directory, text, file_names=FILE_NAMES):
    for name in file_names:
        with write_atomically(directory / name) as temporary:
            temporary.write_text(text)


@pytest.mark.parametrize(("seed", "overwrite"), [(0, False), (0, True), (1, True)])
def test_second_run_is_rejected_while_directory_is_locked(tmp_path, seed, overwrite):
    with open_run(tmp_path):
        record = (tmp_path / "run.json").read_text()
        with pytest.raises(ParameterError, match="locked"), open_run(tmp_path, seed, overwrite):
            pass
        assert (tmp_path / "run.json").read_text() == record


def test_killed_process_releases_lock_and_its_run_resumes(tmp_path):
    script = (
        "import sys, pandas; from lale_orbis.workflow.run_directory import open_run_directory\n"
        f"with open_run_directory(sys.argv[1], {FILE_NAMES}, pandas.DataFrame({TABLE.to_dict('list')}),"
        " {'seed': 0}, False): print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(ParameterError, match="locked"), open_run(tmp_path, overwrite=True):
            pass
        process.kill()
    with open_run(tmp_path) as directory:
        assert directory.is_resumed


def test_run_is_unfinished_until_it_has_replaced_every_file(tmp_path):
    with open_run(tmp_path):
        write_files(tmp_path, "old")
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path, seed=1, overwrite=True):
        write_files(tmp_path, "new", FILE_NAMES[:1])
        raise KeyboardInterrupt
    assert read_unfinished_settings(tmp_path, ["seed"]) == {"seed": 1}
    with open_run(tmp_path, seed=1) as directory:
        assert directory.is_resumed
        write_files(tmp_path, "new")
    assert read_unfinished_settings(tmp_path, ["seed"]) == {}
    with pytest.raises(ParameterError, match="finished"), open_run(tmp_path, seed=1):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {*FILE_NAMES, "run.json"}


def test_record_of_newer_version_is_not_overwritten(tmp_path):
    record = json.dumps({"version": 99, "identity": {}})
    (tmp_path / "run.json").write_text(record)
    with pytest.raises(ValueError, match="newer"), open_run(tmp_path, overwrite=True):
        pass
    assert (tmp_path / "run.json").read_text() == record
