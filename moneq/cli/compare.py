"""Show how energy and time changed between two sets of runs."""

import argparse
import re
import sys

from moneq.cli.progress import track


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would list --to first, where it swallows the baseline's files.
    parser.usage = "%(prog)s BASELINE... --to NEW... [--fail-over PERCENT] [--json]"
    parser.add_argument("baseline", metavar="BASELINE", nargs="+", help="runs before the change")
    parser.add_argument(
        "--to", metavar="NEW", nargs="+", action="extend", required=True, help="runs after it"
    )
    parser.add_argument(
        "--fail-over",
        metavar="PERCENT",
        type=_fraction,
        help="exit with 1 if the mean total energy rose by more than this, such as 5%%",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> int:
    import json
    from dataclasses import asdict

    from moneq.analysis.compare.comparison import compare
    from moneq.report.text.comparison import outcome, text
    from moneq.store.read.run import Run

    paths, split = [*arguments.baseline, *arguments.to], len(arguments.baseline)
    runs = [(path, Run(path)) for path in track(paths, "reading", "files", len(paths))]
    comparison = compare(runs[:split], runs[split:], arguments.fail_over)
    shown = json.dumps(asdict(comparison), indent=2) if arguments.json else text(comparison)
    print(shown, flush=True)
    if comparison.failed:
        print(f"moneq: regression: {outcome(comparison)}", file=sys.stderr)
    return int(comparison.failed)


def _fraction(text: str) -> float:
    """The sign is required, since 0.05 could mean 5% or 0.05%."""
    if not (match := re.fullmatch(r"\+?([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) ?%", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is no percentage. Write it like 5% or 0.5%.")
    return float(match[1]) / 100
