"""What an agent does with the spools that it finds beside its own."""

import os

import pytest
import simulation

from moneq.agent.discovery.inventory import InventoryNotes
from moneq.agent.processes import RankProcess
from moneq.agent.saving import orphans
from moneq.agent.saving.spool_owner import SpoolOwner
from moneq.store.run_info import NodeInfo


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_killed_agents_spool_is_left_to_a_rank_that_is_in_finalize(built, monkeypatch, is_alive):
    spool = simulation.Node(built, [simulation.counter(lambda: 0)]).spool
    rank = RankProcess.of(os.getpid()) if is_alive else RankProcess(os.getpid(), ["0"])
    node = NodeInfo(simulation.described()._replace(output=""), 0, "n0", [0])
    SpoolOwner(node, InventoryNotes("", [], {}), spool, {0: rank}).write_manifest()
    folder = f"moneq-{simulation.RUN_ID}-0"
    os.rename(spool.folder, folder)
    monkeypatch.setattr(orphans.RecoveryAgent, "is_running", lambda self, index: False)

    orphans.sweep(os.path.abspath("own"))
    orphans.await_sweep()
    assert os.path.exists(folder) == is_alive
