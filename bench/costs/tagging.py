"""What a pair of tags costs, beside two reads of the clock."""

import subprocess
import time
import timeit
from collections.abc import Iterator

from support.machine import SETTLE_S
from support.native import FAST, build
from support.results import Row

import moneq

TAG_PAIRS = 300_000
CLOCK_READS = "two clock reads"


def _seconds(statement: str) -> float:
    modules = {"moneq": moneq, "time": time}
    timer = timeit.Timer(statement, timer=time.process_time, globals=modules)
    return timer.timeit(TAG_PAIRS) / TAG_PAIRS


def tag_rows(rounds: int) -> Iterator[Row]:
    serial = build("serial", None)
    outputs = (subprocess.check_output([*FAST, serial, "tags"]).split() for _ in range(rounds))
    in_c = [(float(ours), float(theirs)) for ours, theirs in outputs]
    yield Row("Tag pair in C", "ns", CLOCK_READS, in_c, limit=100, max_ratio=1.5)

    statements = {
        "start_tag and end_tag": 'moneq.start_tag("solve"); moneq.end_tag("solve")',
        "with tag": 'with moneq.tag("solve"): pass',
    }
    moneq.Initialize(interval="1ms")
    time.sleep(SETTLE_S)
    for name, statement in statements.items():
        pairs = [
            (_seconds(statement), _seconds("time.monotonic(); time.monotonic()"))
            for _ in range(rounds)
        ]
        yield Row(f"Tag pair: {name}", "µs", CLOCK_READS, pairs, limit=0.3, max_ratio=3)
    calls = moneq.load(str(moneq.Finalize())).regions["calls"].sum()
    if calls != len(statements) * rounds * TAG_PAIRS:
        raise RuntimeError("the tags that were timed were not all recorded")
