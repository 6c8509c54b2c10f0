"""What a launcher's variables say of this process and its job."""

import os

_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PALS_RANKID", "PALS_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank_among_several() -> int | None:
    """This process's rank, if a launcher started it as one of several."""
    for names in _RANK_AND_SIZE:
        try:
            rank, size = (int(os.environ[name]) for name in names)
        except (KeyError, ValueError):
            continue
        return rank if rank or size > 1 else None
    return None


def job_and_step() -> str:
    """Such as `1234.0`, or "" outside a batch job."""
    for job, step in (("SLURM_JOB_ID", "SLURM_STEP_ID"), ("LSB_JOBID", ""), ("PBS_JOBID", "")):
        if number := os.environ.get(job, "").partition(".")[0]:
            return ".".join(filter(None, (number, os.environ.get(step))))
    return ""
