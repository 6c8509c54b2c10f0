"""A spool's manifest, from which another process makes the node's bundle."""

import json
from pathlib import Path

import pytest

import moneq
from moneq.agent.sampling.spool import MANIFEST, VERSION
from moneq.agent.saving.spool_owner import read_manifest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": VERSION - 1, "identity": {}}, "another version of moneq made it"),
        ({"version": VERSION + 1}, "another version of moneq made it"),
        ({"version": VERSION}, "its manifest is damaged"),
        ({"version": VERSION, "manifest": ["host"]}, "its manifest is damaged"),
        ([VERSION], "its manifest is damaged"),
    ],
)
def test_another_versions_manifest_is_told_from_a_damaged_one(content, message):
    Path(MANIFEST).write_text(json.dumps(content))
    with pytest.raises(moneq.Error, match=message):
        read_manifest(".")
