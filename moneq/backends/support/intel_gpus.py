"""Which Intel GPUs a process may use, for Level Zero and for hwmon."""

import re
from collections.abc import Mapping

from moneq.backends.contract import WHOLE_GPU, GpuAssignment, GpuAssignments
from moneq.backends.support import gpus
from moneq.common.hardware import device_name

INTEGRATED = "0000:00:02.0"


def assign(tiles: Mapping[str, int], variables: Mapping[str, str]) -> GpuAssignments:
    """Applies ZE_AFFINITY_MASK. `tiles` counts those of each GPU that the process may open."""
    addresses = sorted(tiles, key=lambda address: (address == INTEGRATED, address))
    mask = variables.get("ZE_AFFINITY_MASK", "").strip()
    # Unless told otherwise, the runtime numbers tiles. An entry such as 0.1 is for GPUs.
    is_flat = "." not in mask and variables.get("ZE_FLAT_DEVICE_HIERARCHY") != "COMPOSITE"
    numbered = []
    for address in addresses:
        if is_flat and tiles[address]:
            numbered += [(address, str(tile)) for tile in range(tiles[address])]
        else:
            numbered.append((address, WHOLE_GPU))
    usable = {address: [] if mask else [WHOLE_GPU] for address in addresses}
    for entry in gpus.entries(mask):
        match = re.fullmatch(r"([0-9]{1,9})(?:\.([0-9]{1,9}))?(?:\.[0-9]+)?", entry)
        if match and int(match[1]) < len(numbered):
            address, piece = numbered[int(match[1])]
            if not match[2]:
                usable[address].append(piece)
            elif int(match[2]) < max(tiles[address], 1):
                usable[address].append(str(int(match[2])))
    return {
        device_name(address): GpuAssignment(tuple(pieces), max(tiles[address], 1), "tiles")
        for address, pieces in usable.items()
    }
