"""The activity of GPUs' pipes in a saved log. Its times and their order do not matter here."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.compute as pc

from moneq.analysis.roofline.checks import HOW_TO_LOG, check_fields
from moneq.analysis.roofline.samples import FIELDS, Batch, Shares, Source
from moneq.common.errors import Error
from moneq.common.text import printable
from moneq.exchange.importers.formats import dcgmi, nvidia_csv, nvidia_fields
from moneq.exchange.importers.text.csv_table import HEAD_LINES, Sheet
from moneq.exchange.importers.text.lines import Rows, blocks, distinct, flags, matching
from moneq.exchange.importers.text.numbers import Numerals
from moneq.exchange.importers.text.rows import Column, sign_of_data

_POWERS = ("power", "power-instant", "power-average")  # In order of preference.
_JOBS = ("job_id", "slurm_job_id", "hpc_job", "job")
_MIG_SLICES = ("gpu_i_id",)
_NO_JOB = ("", "0", "0.0")
_MOST_WATTS = 1e5  # More is a mark for no value, which a spreadsheet may have rounded.


def read(path: str) -> Source:
    rest, source = blocks(path), Source(path)
    if not (first := next(rest, None)):
        raise Error(f"{printable(path)} is empty. {HOW_TO_LOG}")
    head = first.head(HEAD_LINES).texts
    if matching(head, dcgmi.HEADER).any():
        header = dcgmi.header_in(first)
        columns = _columns(path, dcgmi.titles_of(header))
        rows = dcgmi.rows_in(itertools.chain([first], rest), header)
        source.batches = _batches(_ahead(path, rows), columns, [], [], has_entities=True)
        return source
    for tool, sign in (("nvidia-smi dmon", dcgmi.OF_SMI), ("dcgm-exporter", r"^DCGM_\w+\{")):
        if matching(head, sign).any():
            raise Error(f"{printable(path)} is from `{tool}`, which is not read. {HOW_TO_LOG}")
    sheet = Sheet(first, rest)
    columns = _columns(path, sheet.titles)
    times, jobs, slices = (
        nvidia_csv.first_of(sheet.titles, names) for names in (nvidia_csv.TIMES, _JOBS, _MIG_SLICES)
    )
    last = max([*times, *jobs, *slices, *(column.position for column in columns.values())])
    rows = sheet.rows(*sign_of_data(times, columns[FIELDS[-1]].position), last, source.warnings)
    source.batches = _batches(_ahead(path, rows), columns, jobs, slices, has_entities=False)
    return source


def _columns(path: str, titles: Sequence[str]) -> dict[str, Column]:
    """By `FIELDS`, and `power` if there is one."""
    found = {
        field.name: nvidia_csv.column_of(titles, place, field)
        for place, field in nvidia_fields.fields_in(titles, None).items()
    }
    check_fields(path, np.array([name in found for name in FIELDS]))
    powers = [found[name] for name in _POWERS if name in found]
    activities = {name: found[name] for name in FIELDS if name in found}
    return activities | ({"power": powers[0]} if powers else {})


def _ahead(path: str, pieces: Iterator[Rows]) -> Iterator[Rows]:
    """Splitting lines is half the work and holds no GIL, so the next block is split meanwhile."""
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
    columns: dict[str, Column],
    jobs: Sequence[int],
    slices: Sequence[int],
    has_entities: bool,
) -> Iterator[Batch]:
    numerals, is_logged = Numerals(None, "", options=()), np.zeros(len(FIELDS), bool)
    for rows in pieces:
        numerals.settle(rows, [column.position for column in columns.values()])
        values = np.full((len(FIELDS) + 1, len(rows.numbers)), np.nan)
        for row, name in zip(values, (*FIELDS, "power"), strict=True):
            if column := columns.get(name):
                field = nvidia_fields.Field(name, column.unit)
                row[:] = nvidia_fields.without_blanks(numerals.read(rows, *column), [field])
        is_mig = np.zeros(len(rows.numbers), bool)
        if has_entities:
            is_mig = flags(pc.not_equal(rows.column(0), "GPU"))
        elif slices:
            is_mig = matching(rows.column(slices[0]), r"^\d")
        # A GPU that lacks a pipe has a blank there in every row.
        activity, watts = values[:-1], values[-1]
        is_logged = is_logged | (~np.isnan(activity) & ~is_mig).any(1)
        watts[watts > _MOST_WATTS] = np.nan
        yield Batch(activity, is_logged, watts, is_mig, jobs=_jobs(rows, jobs[0]) if jobs else None)


def _jobs(rows: Rows, position: int) -> Shares:
    names, owner = distinct(rows.column(position))
    names = ["" if name in _NO_JOB else name for name in names]
    return Shares(names, owner, np.arange(len(owner)))
