"""Each policy for a name that is taken."""

from pathlib import Path

import pytest

from moneq.store.publish import Conflict, publish


@pytest.mark.parametrize(
    ("conflict", "placed", "files"),
    [
        (Conflict.REPLACE_IT, ("a.h5", True, ""), {"a.h5": "new"}),
        (Conflict.MOVE_IT, ("a.h5", True, "a.1.h5"), {"a.h5": "new", "a.1.h5": "old"}),
        (Conflict.TAKE_NEXT_NAME, ("a.1.h5", True, ""), {"a.h5": "old", "a.1.h5": "new"}),
        (Conflict.DROP_DRAFT, ("a.h5", False, ""), {"a.h5": "old"}),
    ],
)
def test_a_policy_decides_what_becomes_of_both_files(conflict, placed, files):
    Path("a.h5").write_text("old")
    Path("draft").write_text("new")
    assert publish("draft", "a.h5", lambda _: conflict) == placed
    assert {path.name: path.read_text() for path in Path().iterdir()} == files
