"""The activity of GPUs' pipes in a saved log. Its times and their order do not matter here."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.compute as pc

from moneq.analysis.roofline.checks import HOW_TO_LOG, check_fields
from moneq.analysis.roofline.samples import FIELDS, ActivityLog, GpuBatch, RowShares
from moneq.exchange.importers.formats import dcgmi, nvidia_csv, nvidia_fields, registry
from moneq.exchange.importers.text.csv_table import CsvTable
from moneq.exchange.importers.text.lines import Rows, distinct, matching
from moneq.exchange.importers.text.numbers import NumberParser
from moneq.exchange.importers.text.rows import ValueColumn, data_pattern

_POWERS = ("power", "power-instant", "power-average")  # In order of preference.
_JOBS = ("job_id", "slurm_job_id", "hpc_job", "job")
_MIG_SLICES = ("gpu_i_id",)
_NO_JOB = ("", "0", "0.0")
_MAX_WATTS = 1e5  # More is a mark for no value, which a spreadsheet may have rounded.


def read(path: str) -> ActivityLog:
    """Opens a log of `dcgmi dmon` or LDMS, whose rows are read as its batches are taken."""
    reader, file = registry.detect(path, HOW_TO_LOG)
    source = ActivityLog(path)
    if reader is dcgmi.read:
        columns = _columns(path, dcgmi.column_names(file))
        rows = _ahead(path, dcgmi.data_rows(file))
        source.batches = _batches(rows, columns, [], [], has_entities=True)
        return source
    table = CsvTable(file)
    columns = _columns(path, table.names)
    times = nvidia_csv.first_of(table.names, nvidia_csv.TIMES)
    jobs = nvidia_csv.first_of(table.names, _JOBS)
    slices = nvidia_csv.first_of(table.names, _MIG_SLICES)
    last = max(times + jobs + slices + [column.position for column in columns.values()])
    key_column, pattern = data_pattern(times, columns[FIELDS[-1]].position)
    rows = _ahead(path, table.rows(key_column, pattern, last, source.warnings))
    source.batches = _batches(rows, columns, jobs, slices, has_entities=False)
    return source


def _columns(path: str, names: Sequence[str]) -> dict[str, ValueColumn]:
    """Returns the columns of `FIELDS`, and that of `power` if there is one."""
    found = {
        field.name: nvidia_csv.column_of(names, place, field)
        for place, field in nvidia_fields.fields_in(names).items()
    }
    check_fields(path, np.array([name in found for name in FIELDS]))
    powers = [found[name] for name in _POWERS if name in found]
    activities = {name: found[name] for name in FIELDS if name in found}
    return activities | ({"power": powers[0]} if powers else {})


def _ahead(path: str, pieces: Iterator[Rows]) -> Iterator[Rows]:
    """Splits the next block in a thread meanwhile. That is half the work, and holds no GIL."""
    if not os.path.isfile(path):  # A thread that waits on a pipe would hold up an interrupt.
        yield from pieces
        return
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(next, pieces, None)
        while rows := following.result():
            following = thread.submit(next, pieces, None)
            yield rows


def _batches(
    pieces: Iterable[Rows],
    columns: dict[str, ValueColumn],
    jobs: Sequence[int],
    slices: Sequence[int],
    has_entities: bool,
) -> Iterator[GpuBatch]:
    parser, is_logged = NumberParser(None, "", options=()), np.zeros(len(FIELDS), bool)
    for rows in pieces:
        parser.find_decimal(rows, [column.position for column in columns.values()])
        values = np.full((len(FIELDS) + 1, len(rows.numbers)), np.nan)
        for row, name in zip(values, (*FIELDS, "power"), strict=True):
            if column := columns.get(name):
                field = nvidia_fields.NvidiaField(name, column.unit)
                row[:] = nvidia_fields.without_blanks(parser.read(rows, *column), [field])
        is_mig = np.zeros(len(rows.numbers), bool)
        if has_entities:
            is_mig = np.asarray(pc.not_equal(rows.column(0), "GPU"), bool)
        elif slices:
            is_mig = matching(rows.column(slices[0]), r"^\d")
        # A GPU that lacks a pipe has a blank there in every row.
        activity, watts = values[:-1], values[-1]
        is_logged = is_logged | (~np.isnan(activity) & ~is_mig).any(1)
        watts[watts > _MAX_WATTS] = np.nan
        shares = _jobs(rows, jobs[0]) if jobs else None
        yield GpuBatch(activity, is_logged, watts, is_mig, jobs=shares)


def _jobs(rows: Rows, position: int) -> RowShares:
    names, owner = distinct(rows.column(position))
    names = ["" if name in _NO_JOB else name for name in names]
    return RowShares(names, owner, np.arange(len(owner)))
