"""Which Intel GPUs a process may use, for Level Zero and for hwmon."""

import re
from collections.abc import Mapping

from moneq.backends.contract import WHOLE, Allotment
from moneq.backends.support import gpus
from moneq.common.hardware import device_name

INTEGRATED = "0000:00:02.0"


def allotments(tiles: Mapping[str, int], variables: Mapping[str, str]) -> dict[str, Allotment]:
    """`tiles` counts those of each GPU that the process may open, by its PCI address."""
    addresses = sorted(tiles, key=lambda address: (address == INTEGRATED, address))
    mask = variables.get("ZE_AFFINITY_MASK", "").strip()
    # Unless told otherwise, the runtime numbers tiles. An entry such as 0.1 is for GPUs.
    is_flat = "." not in mask and variables.get("ZE_FLAT_DEVICE_HIERARCHY") != "COMPOSITE"
    numbered = [
        (address, piece)
        for address in addresses
        for piece in (map(str, range(tiles[address])) if is_flat and tiles[address] else [WHOLE])
    ]
    chosen = [(address, WHOLE) for address in addresses if not mask]
    for entry in gpus.entries(mask):
        match = re.fullmatch(r"([0-9]{1,9})(?:\.([0-9]{1,9}))?(?:\.[0-9]+)?", entry)
        if match and int(match[1]) < len(numbered):
            address, piece = numbered[int(match[1])]
            if not match[2] or int(match[2]) < max(tiles[address], 1):
                chosen.append((address, str(int(match[2])) if match[2] else piece))
    return {
        device_name(address): Allotment(
            tuple(piece for at, piece in chosen if at == address), max(tiles[address], 1), "tiles"
        )
        for address in addresses
    }
