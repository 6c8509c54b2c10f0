"""Diagnostics of what is wrong with a node's total, or might be."""

from collections.abc import Container, Iterator

from moneq.accounting import health
from moneq.accounting.attribution import Split
from moneq.accounting.health import Fault
from moneq.accounting.sensor import EXTRAPOLATION, SensorStats
from moneq.accounting.totals import NodeTotal
from moneq.common.diagnostics import Code, Diagnostic

SELF_TEST_REMEDY = "Run `moneq sensors --check`."

_SCOPE_REMEDY = "MONEQ_SCOPE=node gives the job all of it."
_PARTS_TOLERANCE = 1.05
_EXTRAPOLATION_TOLERANCE = 0.2


def gaps(total: NodeTotal) -> Iterator[Diagnostic]:
    """Reports the time for which a counted sensor's energy is absent."""
    for stats in (total.stats[i] for i in total.counted):
        if stats.lost_s > 0:
            what = f"{_title(stats)} {'was reset' if stats.resets else 'could not be read'}"
            text = f"{what}, so the total lacks {stats.lost_s:.3g} s of its energy."
            yield Diagnostic(Code.SENSOR_GAP, text, subject=what)


def faulty_sensors(total: NodeTotal) -> Iterator[Diagnostic]:
    """Reports faulty sensors that are counted, and those that others are counted in place of."""
    replaced = set()
    for position, fault in total.faults.items():
        stats = total.stats[position]
        if position in total.counted:
            yield from _frozen(stats, fault, total)
        elif fault and fault != Fault.ABSENT and (replacements := total.replacements(position)):
            names = ", ".join(total.sensors[i].name for i in replacements)
            if stats.sensor.device not in replaced:
                text = f"{_title(stats)} {symptom(stats, fault)}. Counted in its place: {names}."
                subject = "" if fault == Fault.UNREAD else f"{_title(stats)} {names}"
                yield Diagnostic(Code.SENSOR_REPLACED, text, subject)
            replaced.add(stats.sensor.device)


def contradicted_counters(total: NodeTotal, remedy: str) -> Iterator[Diagnostic]:
    """Reports counted counters that disagree with their device's power reading."""
    for counter, power in health.disagreements(total.stats):
        if any(total.stats[i] is counter for i in total.counted):
            text = (
                f"{_title(counter)} gives {counter.integral:.4g} J, but {power.sensor.name} "
                f"integrates to {power.integral:.4g} J. The counter is counted. {remedy}"
            )
            yield Diagnostic(Code.SENSORS_DISAGREE, text, subject=_title(counter))


def contradicted_whole(total: NodeTotal, remedy: str) -> Iterator[Diagnostic]:
    """Reports a node or module that reads less than the parts inside it."""
    if excess := excess_of_parts(total):
        title = _title(total.stats[total.wholes[0]])
        text = f"{title} {excess} The split by kind is scaled to fit. {remedy}"
        yield Diagnostic(Code.PARTS_EXCEED_WHOLE, text, subject=title)


def extrapolation(total: NodeTotal) -> Iterator[Diagnostic]:
    """Reports a modelled estimate whose inputs were often outside what it was fitted to."""
    for stats in total.stats:
        if stats.sensor.name == EXTRAPOLATION and stats.mean > _EXTRAPOLATION_TOLERANCE:
            text = (
                f"the model was used outside the range of its fit for {stats.mean:.0%} of the "
                "time, where its stated error does not hold. Fit it to runs like this one."
            )
            yield Diagnostic(Code.EXTRAPOLATED, text, subject=EXTRAPOLATION)


def others(splits: Container[Split], others_load: float) -> Iterator[Diagnostic]:
    """Reports why some of what was measured is not the job's."""
    if Split.OTHER_JOBS in splits:
        text = (
            f"the node was shared: other programs kept {others_load:.0%} of it busy, so its energy "
            "is apportioned by CPU time. For a measurement, ask for whole nodes, as with Slurm's "
            f"--exclusive. {_SCOPE_REMEDY}"
        )
        yield Diagnostic(Code.NODE_SHARED, text, subject="load")
    if Split.OTHER_GPUS in splits:
        text = "a GPU ran only other jobs' processes for a while, and that energy is left out."
        yield Diagnostic(Code.GPU_OF_OTHERS, f"{text} {_SCOPE_REMEDY}")
    if Split.SUSPENDED in splits:
        text = "the job was suspended for a while, and that time's energy is left out."
        yield Diagnostic(Code.NODE_SUSPENDED, f"{text} {_SCOPE_REMEDY}")


def excess_of_parts(total: NodeTotal) -> str:
    """Says by how much the parts exceed their whole, or returns "" if they do not."""
    whole_j, parts_j = total.joules(total.wholes), total.joules(total.parts)
    slack_j = sum(total.stats[i].slack_j for i in (*total.wholes, *total.parts))
    if parts_j <= whole_j * _PARTS_TOLERANCE + slack_j:
        return ""
    return f"gives {whole_j:.4g} J, which is less than the {parts_j:.4g} J of its parts."


def symptom(stats: SensorStats, fault: Fault) -> str:
    """Puts a fault into words that follow the sensor's name."""
    if fault == Fault.FROZEN:
        return f"was frozen for {stats.still_s:.3g} s"
    if fault == Fault.STALE:
        return f"was frozen for {stats.stale_s:.3g} s, as its device took no new reading"
    return "could not be read for most of the run"


def _frozen(stats: SensorStats, fault: Fault | None, total: NodeTotal) -> Iterator[Diagnostic]:
    title = _title(stats)
    if fault == Fault.FROZEN and not stats.integral:
        text = (
            f"{title} never moved, so it adds 0 J. Virtual machines often show such counters. "
            "Set MONEQ_BACKENDS=estimate,proc for an estimate."
        )
        yield Diagnostic(Code.SENSOR_FROZEN, text)
    elif fault == Fault.STALE:
        text = f"{title} {symptom(stats, fault)}. Its last value is counted. {SELF_TEST_REMEDY}"
        yield Diagnostic(Code.SENSOR_FROZEN, text, subject=title)
    elif health.has_frozen(stats, total.stats):
        text = f"{title} {symptom(stats, Fault.FROZEN)}, which the total lacks. {SELF_TEST_REMEDY}"
        yield Diagnostic(Code.SENSOR_FROZEN, text, subject=title)


def _title(stats: SensorStats) -> str:
    return f"{stats.sensor.backend}: {stats.sensor.name}"
