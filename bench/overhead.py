"""What moneq costs, each figure beside a reference that is measured in turn with it.

Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from back_ends import absent_rows, stuck_rows
from crowd import crowd_rows
from life_cycle import life_cycle_rows
from memory import memory_rows
from original import original_sheets
from peers import accuracy_sheets, cost_sheets
from reads import read_sheets
from rows import Row, Sheet
from sampling import sample_rows, share_rows, tick_rows
from slowdown import slowdown_sheets
from stage import HERE, ZONES, staged
from tagging import tag_rows

import moneq
from moneq.backends.machine import Machine
from moneq.report.text.layout import join_sections, table
from moneq.settings import Settings

PARTS: dict[str, Callable[[int], Iterable[Row | Sheet]]] = {
    "sampling": sample_rows,
    "share": share_rows,
    "ticks": tick_rows,
    "crowd": crowd_rows,
    "tags": tag_rows,
    "life-cycle": life_cycle_rows,
    "memory": memory_rows,
    "absent": absent_rows,
    "stuck": stuck_rows,
    "reads": read_sheets,
    "slowdown": slowdown_sheets,
    "original": original_sheets,
    "peers": cost_sheets,
    "accuracy": accuracy_sheets,
}


def sheet_of(rows: list[Row], rounds: int) -> Sheet:
    return Sheet(
        "Costs beside a reference",
        ("Measure", ">moneq", "Reference", ">Ratio (range)", "Target"),
        [row.cells() for row in rows],
        [row._asdict() | {"is_met": row.is_met} for row in rows],
        f"Medians of {rounds} rounds, on {len(ZONES)} planted RAPL files.",
        all(row.is_met for row in rows),
    )


def machine() -> dict[str, object]:
    return {
        "processor": Machine(Settings()).processor.name or platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "moneq": moneq.__version__,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="pairs measured for each figure")
    parser.add_argument(
        "--json", type=Path, default=HERE.parent / "out/bench.json", help="where to save each round"
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"a PART is one of {', '.join(PARTS)}")
    rounds, saved = max(arguments.rounds, 2), arguments.json.resolve()
    saved.parent.mkdir(parents=True, exist_ok=True)

    results: list[Row | Sheet] = []
    sheets: list[Sheet] = []
    try:
        for part in arguments.parts or PARTS:
            print(f"Measuring {part}", file=sys.stderr)
            with staged():
                results += PARTS[part](rounds)
    finally:  # A part that fails does not take the earlier ones' results along.
        rows = [result for result in results if isinstance(result, Row)]
        sheets += [sheet_of(rows, rounds)] if rows else []
        sheets += [result for result in results if isinstance(result, Sheet)]
        for sheet in sheets:
            print(
                join_sections([sheet.title, table(sheet.headers, sheet.cells), sheet.note]),
                end="\n\n",
            )
        document = machine() | {"rounds": rounds, "tables": [s._asdict() for s in sheets]}
        saved.write_text(json.dumps(document, indent=1) + "\n")
        print(f"Every round is in {saved}.")
    return 0 if all(sheet.is_met for sheet in sheets) else 1


if __name__ == "__main__":
    sys.exit(main())
