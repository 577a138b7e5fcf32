from types import SimpleNamespace

import numpy as np
import pytest

from lale_orbis import OrbisSampler
from lale_orbis.repair import resampler

GB = 2**30


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    """Mock a machine with 64 GB available, and return a function that writes its cgroup files."""

    def write_files(membership, files):
        for name, content in (files | {"cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(resampler, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(resampler, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected_gb"),
    [
        ("0::/", {"memory.max": 4 * GB, "memory.current": 3 * GB, "memory.stat": f"inactive_file {GB}"}, 2),
        ("0::/", {"memory.max": "max", "memory.current": GB}, 64),
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": 4 * GB, "pod/memory.current": GB}, 3),
        (
            "5:cpu:/\n4:memory:/docker/x",
            {"memory/memory.limit_in_bytes": GB, "memory/memory.usage_in_bytes": 0},
            1,
        ),
    ],
)
def test_cgroup_limit_reduces_available_memory(mock_cgroups, membership, files, expected_gb):
    mock_cgroups(membership, files)
    assert resampler.get_available_bytes() == expected_gb * GB


@pytest.mark.usefixtures("mock_cgroups")
def test_machine_memory_is_available_without_cgroups():
    assert resampler.get_available_bytes() == 64 * GB


def test_repair_that_exceeds_available_memory_raises(mock_cgroups):
    mock_cgroups("0::/", {"memory.max": 10**7, "memory.current": 0})
    X = np.tile(np.arange(80_000)[:, None] % 2, 200).astype("int8")
    sampler = OrbisSampler(
        favorable_labels=[1], protected_attributes=[{"feature": 0, "reference_group": [1]}]
    )
    with pytest.raises(MemoryError, match=r"[\d,]+ rows .* GB"):
        sampler.fit_resample(X, np.arange(80_000) < 400)
