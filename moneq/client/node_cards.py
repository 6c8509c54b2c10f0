"""On Blue Gene/Q one meter covers a card of 32 hosts, so they make one node with one agent."""

import json

from moneq._settings import Settings
from moneq._wire import Json
from moneq.client import _core
from moneq.client.team import Team

_HOSTS_PER_CARD = 32


def merge(world: Team, host: Json | None, settings: Settings) -> Json | None:
    """Collective. A host's lowest rank describes it, and gets what its agent is to stand for.

    The ranks of a card's other hosts are guests. They share no memory with its agent, so their
    tags are not recorded.
    """
    card = _core.node_card() if host and "emon" in (settings.backends or ["emon"]) else None
    if not world.total(card is not None):
        return host
    team = world.split(card)
    if team is None or host is None or card is None:
        return host
    lines = b"".join(team.gather_in_rounds(json.dumps(host["ranks"]).encode() + b"\n"))
    team.free()
    if team.rank:
        return None
    guests = [rank for line in lines.splitlines()[1:] for rank in json.loads(line)]
    shared = (
        f"the job has only part of a node card. EMON measures all its {_HOSTS_PER_CARD} compute "
        "nodes, so the others' energy is in the total."
    )
    return host | {
        "name": "R{}-C{}-M{}-N{}".format(*card.to_bytes(4, "big")),
        "guest_ranks": guests,
        "doubts": [shared] * (team.size < _HOSTS_PER_CARD),
    }
