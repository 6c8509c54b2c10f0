"""Tells which GPU a meter measures that has only a number, such as Cray's accel0.

Nothing says which that is. But a meter cannot be that of a GPU whose own sensor reads otherwise.
"""

from collections.abc import Mapping, Sequence

# A meter has the losses of the GPU's board too.
_TOLERANCE = 0.25
# Either sensor may have seen a burst of this power that the other has yet to see.
_MAX_GPU_W = 1000.0
_WINDOW_S = 4.0


class NumberedMeters:
    """Rules out pairs of a meter and a GPU. `lag_s` is how far their readings can be apart."""

    def __init__(self, meters: Sequence[str], gpus: Sequence[str], lag_s: float) -> None:
        self._candidates = {meter: set(gpus) for meter in meters}
        self._has_every_gpu = len(gpus) >= len(meters)
        self._slack_j = lag_s * _MAX_GPU_W
        self._since_s = 0.0
        self._base_j: Mapping[str, float] = dict.fromkeys([*meters, *gpus], 0.0)

    def compare(self, time_s: float, joules: Mapping[str, float]) -> None:
        """Takes each device's energy since the start of the run, which was `time_s` ago."""
        # The window starts anew, or GPUs that work in turns would look alike.
        recent_j = {device: joules[device] - base_j for device, base_j in self._base_j.items()}
        for meter, gpus in self._candidates.items():
            gpus -= {gpu for gpu in gpus if self._differ(recent_j[meter], recent_j[gpu])}
        if time_s - self._since_s >= _WINDOW_S:
            self._since_s, self._base_j = time_s, dict(joules)

    def gpus_of(self, meter: str) -> list[str]:
        """Returns the GPUs that a meter may measure, or none if it may be one that is not seen."""
        own = self._candidates[meter]
        rivals = sum(not own.isdisjoint(gpus) for gpus in self._candidates.values())
        return sorted(own) if self._has_every_gpu or rivals <= len(own) else []

    def _differ(self, one_j: float, other_j: float) -> bool:
        return abs(one_j - other_j) > _TOLERANCE * max(one_j, other_j) + self._slack_j
