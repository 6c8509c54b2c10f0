"""A run's sensors, as the records that the rules of accounting take."""

from moneq.accounting.sensor import Sensor
from moneq.store.read.run import Run

_SAME_NAME = ("name", "kind", "unit", "backend", "device", "part_of", "limits", "model")


def sensors_of(run: Run) -> list[Sensor]:
    """Returns one for each row of `run.sensors`."""
    return [
        Sensor(
            **{column: row[column] for column in _SAME_NAME},
            includes=tuple(filter(None, row["includes"].split(","))),
            resolution=float(row["resolution"]),
            refresh_s=float(row["refresh_s"]),
            is_estimate=row["backend"] == "estimate",
        )
        for row in run.sensors
    ]
