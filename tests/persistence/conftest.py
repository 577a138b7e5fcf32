import json
import zipfile

import pytest

from lale_orbis.persistence import serialization


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.skops"


@pytest.fixture
def edit_file():
    """Change a file's nodes and members. With `update_checksum`, the file stays valid."""

    def edit_file(path, change, update_checksum=False):
        members = serialization.read_archive(path)
        schema = json.loads(members["schema.json"])
        change(schema["content"], members)
        members["schema.json"] = json.dumps(schema).encode()
        if update_checksum:
            return serialization.write_archive(members, path)
        with zipfile.ZipFile(path, "w") as file:
            for name, data in members.items():
                file.writestr(name, data)

    return edit_file
