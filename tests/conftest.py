import os
import tarfile
from pathlib import Path

import pytest
from harness import agents
from planted import Node, wait_until

FIELD = os.environ.get("FIELD_DATA") and Path(os.environ["FIELD_DATA"]).resolve()
_INHERITED = ("MONEQ_", "SLURM_", "PBS_", "LSB_", "PMI_")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test has its own folder, spool and hardware, and must leave no agent behind."""
    for name in [name for name in os.environ if name.startswith(_INHERITED)]:
        monkeypatch.delenv(name)
    for folder in ("work", "spool", "sysroot"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    monkeypatch.setenv("MONEQ_SPOOL", str(tmp_path / "spool"))
    monkeypatch.setenv("MONEQ_SYSROOT", str(tmp_path / "sysroot"))
    yield
    wait_until(lambda: not agents())


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "sysroot")


@pytest.fixture
def package(node):
    """One RAPL package. Programs find it with first_package()."""
    return node.zone("intel-rapl:0", "package-0")


@pytest.fixture
def field_tree(node):
    """Unpacks a capture of a real machine's sysfs as the node's."""
    if not FIELD or not (FIELD / "sysfs").is_dir():
        pytest.skip("FIELD_DATA does not name the folder of field captures")

    def unpack(name):
        with tarfile.open(FIELD / "sysfs" / f"{name}.tar.gz") as archive:
            archive.extraction_filter = lambda member, _: member  # Some links dangle on purpose.
            archive.extractall(node.root)
        return node

    return unpack
