"""Puts into words what is wrong with a node's total, or might be."""

import os
from collections.abc import Iterator

from moneq.accounting import health
from moneq.accounting.health import Fault, Meter
from moneq.accounting.totals import Total
from moneq.backends.contract import EXTRAPOLATION

_TOLERATED_EXCESS = 1.05
# Others must have used this much to be worth a warning. The kernel counts load in coarse steps.
_SHARED_THREADS, _SHARED_SHARE, _SHARED_FOR_S = 0.5, 0.05, 1.0
_BEARABLE_EXTRAPOLATION = 0.2
_CHECK = "Run `moneq sensors --check`."


def losses(total: Total) -> Iterator[str]:
    """Energy that is known to be absent. In strict mode each is an error."""
    for meter in (total.meters[i] for i in total.counted):
        if meter.lost_s > 0:
            why = "was reset" if meter.resets else "could not be read"
            yield f"{meter.title} {why}, so the total lacks {meter.lost_s:.3g} s of its energy."


def doubts(total: Total) -> Iterator[str]:
    replaced = set()
    for position, fault in total.faults.items():
        meter = total.meters[position]
        if position in total.counted:
            yield from _of_counted(meter, fault, total)
        elif fault and fault != Fault.ABSENT and (stand_ins := total.stand_ins(position)):
            names = ", ".join(total.meters[i].sensor.name for i in stand_ins)
            if meter.sensor.device not in replaced:
                yield f"{meter.title} {symptom(meter, fault)}. Counted in its place: {names}."
            replaced.add(meter.sensor.device)

    counted = [total.meters[i] for i in total.counted]
    for counter, power in health.counter_and_power_pairs(total.meters):
        if any(meter is counter for meter in counted) and not health.agree(counter, power):
            yield (
                f"{counter.title} gives {counter.integral:.4g} J, but {power.sensor.name} "
                f"integrates to {power.integral:.4g} J. The counter is counted. {_CHECK}"
            )
    if excess := parts_over_whole(total):
        title = total.meters[total.wholes[0]].title
        yield f"{title} {excess} The split by kind is scaled to fit. {_CHECK}"


def parts_over_whole(total: Total) -> str:
    whole_j, parts_j = total.joules(total.wholes), total.joules(total.parts)
    slack_j = sum(total.meters[i].slack_j for i in (*total.wholes, *total.parts))
    if parts_j <= whole_j * _TOLERATED_EXCESS + slack_j:
        return ""
    return f"gives {whole_j:.4g} J, which is less than the {parts_j:.4g} J of its parts."


def symptom(meter: Meter, fault: Fault) -> str:
    if fault == Fault.FROZEN:
        return f"was frozen for {meter.still_s:.3g} s"
    if fault == Fault.STALE:
        return f"was frozen for {meter.stale_s:.3g} s, as its device took no new reading"
    return "could not be read for most of the run"


def _of_counted(meter: Meter, fault: Fault | None, total: Total) -> Iterator[str]:
    if fault == Fault.FROZEN and not meter.integral:
        yield (
            f"{meter.title} never moved, so it adds 0 J. Virtual machines often show such "
            "counters. Set MONEQ_BACKENDS=estimate,proc for an estimate."
        )
    elif fault == Fault.STALE:
        yield f"{meter.title} {symptom(meter, fault)}. Its last value is counted. {_CHECK}"
    elif health.has_frozen(meter, total.meters):
        yield f"{meter.title} {symptom(meter, Fault.FROZEN)}, which the total lacks. {_CHECK}"


def extrapolation(total: Total) -> Iterator[str]:
    for meter in total.meters:
        if meter.sensor.name == EXTRAPOLATION and meter.mean > _BEARABLE_EXTRAPOLATION:
            yield (
                f"the model was used outside the range of its fit for {meter.mean:.0%} of the "
                "time, where its stated error does not hold. Fit it to runs like this one."
            )


def shared_node(total: Total, agent_cpu_s: float) -> Iterator[str]:
    """Sensors see all that runs on the node. An estimate sees the job alone."""
    usage = {m.sensor.name: m for m in total.meters if m.backend.name == "proc" and m.covered_s}
    if not total.is_measured or not usage.keys() >= {"node-load", "job-cpu"}:
        return
    threads, seconds = os.cpu_count() or 1, usage["node-load"].covered_s
    share = usage["node-load"].mean - usage["job-cpu"].mean - agent_cpu_s / seconds / threads
    if seconds >= _SHARED_FOR_S and share >= max(_SHARED_SHARE, _SHARED_THREADS / threads):
        yield (
            f"the node was shared: other programs kept {share:.0%} of it busy, and their energy "
            "is in the total. Ask for whole nodes, as with Slurm's --exclusive."
        )
