"""An HPE Cray node, as its controller measures it out of band."""

import errno
import re
from collections.abc import Iterator

from moneq.accounting.sensor import Sensor
from moneq.backends.contract import Backend, Unavailable
from moneq.backends.machine import Machine, list_folder, read_integer
from moneq.backends.probes import ScanFile
from moneq.common.hardware import MI300A_LIMITS, NODE, PART_KINDS

_KINDS = {"": "node", "cpu": "cpu", "memory": "memory", "accel": "gpu"}
_UNITS = {"energy": "J", "power": "W", "power_cap": "W", "temp": "degC"}
# It leaves out capped_energy and overshoot_energy, which are no consumption.
_FILE = r"(?:(cpu|memory|accel)(\d*)_)?(energy|power|power_cap|temp)"
_LIMITS = {
    "node": "It has steps of 1 J and 1 W, so rounding dominates a short region.",
    "gpu": "Its number need not be that of CUDA or HIP. On MI250X it is a card, or two GPUs.",
}


class CrayPm(Backend):
    refresh_s = 0.1
    passing_errors = (errno.EAGAIN, errno.ENODATA, errno.EBADMSG)

    def discover(self, machine: Machine) -> Iterator[Sensor]:
        folder = machine.path("/sys/cray/pm_counters")
        files = [match for entry in list_folder(folder) if (match := re.fullmatch(_FILE, entry))]
        if not files:
            raise Unavailable(
                f"no meter in {folder}",
                "Only HPE Cray compute nodes have one. In a container, mount the host's /sys.",
            )
        scan_hz = read_integer(f"{folder}/raw_scan_hz") or 0
        names = {file[0] for file in files}
        # Only a node of APUs has numbered accelerators and no CPU domain.
        has_apus = "accel0_energy" in names and not names & {"cpu_energy", "cpu0_energy"}

        def order(file: re.Match[str]) -> tuple[int, ...]:
            domain, number, quantity = file.groups("")
            return list(_KINDS).index(domain), int(number or -1), list(_UNITS).index(quantity)

        for file in sorted(files, key=order):
            domain, number, quantity = file.groups("")
            kind, is_apu = _KINDS[domain], has_apus and domain == "accel"
            sensor = Sensor(
                file[0],
                kind,
                _UNITS[quantity],
                ScanFile(f"{folder}/{file[0]}", f"{folder}/freshness", f"{folder}/startup"),
                is_draw=quantity != "power_cap",
                refresh_s=1 / scan_hz if 0 < scan_hz <= 1000 else 0.0,
                limits=_limits(kind, quantity, is_apu),
            )
            if domain:
                sensor = sensor._replace(
                    device=f"cray-{domain}{number}",
                    part_of="cray-cpu" if domain == "cpu" and number else NODE,
                    includes=PART_KINDS if is_apu else (kind,),
                )
            yield sensor


def _limits(kind: str, quantity: str, is_apu: bool) -> str:
    if quantity == "power_cap":
        return "0 means no cap."
    if quantity == "temp":
        return ""
    return MI300A_LIMITS if is_apu else _LIMITS.get(kind, "")
