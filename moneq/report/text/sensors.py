"""The text of `moneq sensors` and of `moneq cap`."""

from moneq.common.text import printable, quantity
from moneq.report.listings import ListedLimit, ListedSensor, SensorCheck, UnavailableBackend
from moneq.report.text.layout import bullets, join_sections, table
from moneq.report.wording import sensor_limits, small_quantity


def sensors_text(
    coverage: str,
    sensors: list[ListedSensor],
    unavailable: list[UnavailableBackend],
    check: SensorCheck | None,
) -> str:
    headers = ("Sensor", "Kind", "Counted", ">Now", ">Updates", ">Resolution", ">Read", "Scope")
    limits = sensor_limits((listed.sensor.name, listed.sensor.limits) for listed in sensors)
    sections = [coverage, table(headers, map(_sensor_row, sensors)), bullets("Limits", limits)]
    sections.append(bullets("Unavailable", map(str, unavailable)))
    if check:
        sections += _check_sections(check)
    return join_sections(sections)


def _sensor_row(listed: ListedSensor) -> list[str]:
    sensor = listed.sensor
    return [
        sensor.full_name,
        sensor.kind,
        "yes" if listed.is_counted else "no",
        quantity(listed.value, sensor.unit),
        small_quantity(sensor.refresh_s, "s"),
        small_quantity(sensor.resolution, sensor.unit),
        small_quantity(listed.read_cost_s, "s"),
        sensor.scope,
    ]


def _check_sections(check: SensorCheck) -> list[str]:
    rows, failures = [], []
    for one in check.sensors:
        name = f"{one.backend}/{one.name}"
        result = "FAILED" if one.failures else "passed" if one.tested else "only shown"
        rows.append((name, quantity(one.rest_w, "W"), quantity(one.load_w, "W"), one.gaps, result))
        failures += [f"{name}: {failure}" for failure in one.failures]
    return [
        printable(f"Check of {check.machine}"),
        table(("Sensor", ">At rest", ">CPUs busy", ">Gaps", "Result"), rows),
        bullets("Failures", failures),
        f"{check.summary} Please send all of this output to moneq's maintainers.",
    ]


def limits_text(limits: list[ListedLimit], unavailable: list[UnavailableBackend]) -> str:
    rows = []
    for limit in limits:
        watts = limit.limit_w, limit.min_w, limit.max_w
        cells = ["-" if value is None else f"{value:g} W" for value in watts]
        note = "not this job's" if not limit.usable else "" if limit.enabled else "switched off"
        rows.append((f"{limit.backend}/{limit.name}", limit.kind, *cells, note))
    headers = ("Device", "Kind", ">Limit", ">Lowest", ">Highest", "Note")
    listing = table(headers, rows) or "No power limit can be read here."
    return join_sections([listing, bullets("Unavailable", map(str, unavailable))])
