"""Made-up logs of GPU activity, and `moneq roofline` run on them."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from field import FIELD
from in_process import command
from logs import START_UNIX_S

PIPES = ("fp16", "fp32", "fp64", "tensor")
A100 = np.array([78, 19.5, 9.7, 19.5])
TAGS = ",".join(f"{name}_active" for name in (*PIPES, "dram"))
NO_VALUE = 140737488355328.0
# FP16, FP32, FP64, tensor and DRAM.
KNOWN = [
    (0, 0, 0.1, 0, 0.8),
    (0, 0, 0.6, 0, 0.2),
    (0, 0.4, 0, 0, 0.5),
    (0.1, 0.2, 0.3, 0.4, 0.1),
    (0, 0, 0.2, 0, 0.4),
    (0, 0, 0, 0, 0.3),
    (0, 0, 0, 0, 0),
]


def shown(*words):
    return command("roofline", *words).stdout


def roofline(*words):
    return json.loads(shown(*words, "--json"), parse_constant=pytest.fail)


def refusal(*words, status=1):
    result = command("roofline", *words, status=status)
    assert result.stdout == ""
    return result.stderr.splitlines()[-1]


def saved(text, name="log.txt"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def dmon(rows, watts=200, entity="GPU 0"):
    header = "#Entity   POWER    FP16A    FP32A    FP64A    TENSO    DRAMA\nID         W\n"
    cells = ("".join(f"{cell:<9}" for cell in (watts, *row)) for row in rows)
    return header + "".join(f"{entity:<10}{line}\n" for line in cells)


def ldms(rows, jobs=7, watts=200, gpus=1):
    jobs, watts = (np.broadcast_to(column, len(rows)) for column in (jobs, watts))
    return f"#Time,ProducerName,job_id,gpu_id,power_usage,{TAGS}\n" + "".join(
        f"{START_UNIX_S + n // gpus}.5,nid1,{job},{n % gpus},{power},{','.join(map(str, row))}\n"
        for n, (row, job, power) in enumerate(zip(rows, jobs, watts, strict=True))
    )


def figures(found):
    """Returns a roofline's figures as one flat dict, for `approx`."""
    flat = {key: found[key] for key in ("samples", "dropped", "memory_bound", "compute_bound")}
    for key in ("flop_share", "median_intensity"):
        flat |= {(key, pipe): value for pipe, value in found[key].items()}
    return flat


def by_numpy(rows):
    """Returns the `figures` that rows of activity must give under an A100's roof."""
    rows = np.array(rows, float)
    valid = rows[rows[:, :4].any(1)]
    flops = valid[:, :4] * A100
    flops = np.column_stack([flops, flops @ [0.25, 0.5, 1, 1]])
    with np.errstate(all="ignore"):
        intensity = flops / (valid[:, 4:] * 1.555)
    medians = [
        np.median(i[f > 0]) if f.any() else math.inf
        for i, f in zip(intensity.T, flops.T, strict=True)
    ]
    medians = [median if math.isfinite(median) else None for median in medians]
    bound = np.mean(intensity[:, 4] < 9.7 / 1.555)
    return figures(
        {
            "samples": len(valid),
            "dropped": len(rows) - len(valid),
            "memory_bound": bound,
            "compute_bound": 1 - bound,
            "flop_share": dict(zip(PIPES, flops[:, :4].sum(0) / flops[:, :4].sum(), strict=True)),
            "median_intensity": dict(zip((*PIPES, "pseudo64"), medians, strict=True)),
        }
    )


def random_rows(chance, count):
    return (
        chance.random((count, 5)) * (chance.random((count, 5)) < [0.2, 0.5, 0.5, 0.2, 0.9])
    ).round(6)


def field_log(name):
    if not FIELD:
        pytest.skip("FIELD_DATA does not name the folder of field captures")
    return FIELD / "logs" / name
