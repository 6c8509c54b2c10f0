"""Logs that give less than they seem to, and MonEQ's text after a spreadsheet has saved it."""

import pytest
from harness import joules, regions
from logs import START_UNIX_S, has, imported, meter_csv, refusal


def ldms(**seconds):
    rows = [
        f"{START_UNIX_S + s},{host},0,10\n" for host, n in seconds.items() for s in range(n + 1)
    ]
    return "#Time,ProducerName,gpu_id,power_usage\n" + "".join(rows)


@pytest.mark.parametrize(
    ("text", "energy_j", "words"),
    [
        (ldms(a=10, b=5), 150, "samples for only 5 s, against 10 s"),
        (ldms(a=10, b=0), 100, "gives no energy"),
        (meter_csv([0, 1, 2], -10), None, "gives no energy"),
    ],
)
def test_a_node_that_lacks_energy_is_reported(text, energy_j, words):
    summary = imported(text)
    assert summary["energy_j"] == (energy_j and joules(energy_j))
    assert has(summary, words)


def test_columns_that_change_early_are_refused_and_not_skipped():
    rows = [f"{START_UNIX_S + s},100{',5' if s > 4 else ''}" for s in range(10)]
    text = "\n".join(["time,power (W)", *rows[:5], "time,power (W),energy (J)", *rows[5:]])
    assert "the columns change here" in refusal(text)


def test_a_point_that_may_group_thousands_is_asked_about_between_tabs():
    rows = [f"{START_UNIX_S + s}\t{watts}" for s, watts in enumerate(["950", "1.050", "950"])]
    text = "\n".join(["time\tpower (W)", *rows])
    assert "--decimal" in refusal(text)
    assert imported(text, "--decimal", "comma")["energy_j"] == joules(2000)


def test_nodes_that_end_a_sample_apart_get_no_warning():
    assert imported(ldms(a=10, b=9))["warnings"] == []


@pytest.mark.parametrize(
    ("stamp", "padding"), [("21.03.2026 14:02", ","), ('"Mar 21, 2026 14:02"', "")]
)
def test_moneq_text_with_its_local_time_respelled(stamp, padding):
    lines = [
        f"{stamp},{START_UNIX_S + s},{s * 1600000000},{s}.0000000,1,0,4,1000,500,250,0,0,0,0,0"
        for s in range(9)
    ]
    lines.insert(6, "---MonEQ_END_POWER_TAG=work")
    lines.insert(2, "---MonEQ_START_POWER_TAG=work")
    summary = imported("".join(f"{line}{padding}\n" for line in lines))
    assert (summary["energy_j"], regions(summary)) == (joules(8000), {"work": joules(4000)})
