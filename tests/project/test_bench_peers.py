"""The harness of the peer benchmarks. No peer is installed or run here."""

import importlib
import os
from pathlib import Path

import pytest

import moneq


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    importlib.import_module("peers.inside.program")
    package = importlib.import_module("peers")
    yield package
    package.sandbox.unshare.cache_clear()


@pytest.fixture
def namespaces(peers):
    try:
        peers.sandbox.unshare()
    except peers.packages.Failure as failure:
        pytest.skip(str(failure))


def test_planted_counters_wrap_and_hold_the_energy_that_is_claimed(peers, tmp_path):
    rapl, powercap = peers.inside.rapl, Path(os.environ["MONEQ_SYSROOT"], "sys/class/powercap")
    rapl.plant(has_dram=False, wraps=True, powercap=powercap)
    moneq.Initialize(backends="powercap", output=tmp_path / "run.h5")
    planted_j = rapl.Packages(powercap).draw(watts=1000, seconds=0.1)
    assert moneq.load(moneq.Finalize()).energy_j == pytest.approx(planted_j, abs=1e-3)
    assert planted_j >= 99.99
    assert all(int(path.read_text()) < 10**11 for path in powercap.glob("*/energy_uj"))


@pytest.mark.parametrize(
    ("times_ms", "share"),
    [
        ([tick + 0.02 * (-1) ** tick for tick in range(-5, 1005)], 1),
        ([tick + late for tick in range(0, 1000, 2) for late in (0.1, 0.12)], 0.5),
        (range(1001, 2000), 0),
    ],
)
def test_a_tick_counts_once_however_many_samples_it_holds(peers, times_ms, share):
    assert peers.inside.program.delivered([ms / 1000 for ms in times_ms], 0.001) == share


@pytest.mark.slow
def test_peer_that_cannot_be_installed_stays_in_the_table(peers, namespaces, monkeypatch):
    def refuse(requirement, *others):
        raise peers.packages.Failure(f"cannot install {requirement}")

    monkeypatch.setattr(peers.sandbox, "install", refuse)
    measures = [row for row in peers.accuracy.MEASURES if row.job.wraps] + [peers.cost.MEASURES[1]]
    table = peers.comparison.compare("Title", measures, "", rounds=9, budget_s=0)

    assert table.cells[0][1:] == ("+0.00", *["FAILED"] * 5)
    assert table.cells[1][2:] == ("not offered", "not offered", "FAILED", "not offered", "FAILED")
    assert "Zeus FAILED: cannot install zeus==" in table.note
    assert table.figures["rounds"] == 1
    assert table.is_met


def test_without_namespaces_nothing_runs_and_the_table_gives_the_remedy(peers, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (table,) = peers.cost_tables(1)
    assert table.cells == [("`unshare` is not on the PATH. Install util-linux.",)]
