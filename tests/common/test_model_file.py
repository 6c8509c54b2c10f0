"""The JSON file of a fitted model."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
from harness import TESTS, execute
from models import model_value

from moneq import Error
from moneq.common import model_file

SAMPLE = TESTS / "samples/model-1.json"


def refusal(data):
    Path("model.json").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    with pytest.raises(Error, match=r"^model\.json ") as raised:
        model_file.load("model.json")
    return str(raised.value)


def test_model_of_the_first_format_still_gives_its_watts():
    model = model_file.load(str(SAMPLE))
    names = ["intercept", "frequency", "cycles*frequency^2", "cache-misses"]
    assert [term.name for term in model.terms] == names
    watts = model_value(model, {"frequency": 2e9, "cycles": 1e10, "cache-misses": 5e7})
    assert watts == pytest.approx(40 + 10 + 40 + 10)


def test_saving_gives_the_same_file_back():
    model_file.save(model_file.load(str(SAMPLE)), "model.json")
    assert Path("model.json").read_text() == SAMPLE.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_model_that_an_editor_saved_reads_alike(encoding):
    Path("model.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert model_file.load("model.json") == model_file.load(str(SAMPLE))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "is not a moneq model"),
        ({"format_version": 2}, "has format version 2, and this moneq reads up to version 1"),
        ({"kind": "fan"}, "kind is not one of total, cpu"),
        ({"error": float("nan")}, "error is not a usable number"),
        ({"terms": []}, "terms is not a list of 1 to 256"),
        ({"terms": [{"coefficient": 1, "powers": {"x": 1}}]}, "'x' of term 1 is not in ranges"),
        ({"terms": [{"coefficient": 1, "powers": {"cycles": 2}}]}, "term 1 is not one counter"),
    ],
)
def test_damaged_model_is_refused_with_the_field(change, message):
    assert message in refusal(json.loads(SAMPLE.read_text()) | change)


def test_what_is_no_model_is_refused():
    assert "no valid JSON at line 6" in refusal(SAMPLE.read_bytes()[:100])
    assert "no valid JSON" in refusal(b"[" * 100_000)
    assert "over 1 MiB" in refusal(b" " * 2**21)
    os.mkfifo("pipe")
    with pytest.raises(Error, match="not a plain file"):
        model_file.load("pipe")


def test_any_wrong_value_is_refused_or_leaves_a_model_that_can_be_evaluated():
    chance, refused = random.Random(0), 0
    for _ in range(400):
        holder = fields = json.loads(SAMPLE.read_text())
        while True:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list) and chance.random() < 0.8):
                break
            holder = holder[key]
        holder[key] = chance.choice([None, True, -1, 0, 1.5, 10**400, "x", [], [[]], {}, {"a": 1}])
        Path("model.json").write_text(json.dumps(fields))
        try:
            model = model_file.load("model.json")
        except Error:
            refused += 1
        else:
            assert isinstance(model_value(model, dict.fromkeys(model.ranges, 2.0)), float)
    assert 300 < refused < 400


def test_loading_a_model_needs_no_numpy():
    source = (
        f"import sys, moneq.common.model_file as m; m.load({str(SAMPLE)!r}); "
        "print('numpy' in sys.modules)"
    )
    assert execute([sys.executable, "-c", source]).stdout == "False\n"
