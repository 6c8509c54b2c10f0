# The timeline: a fixed array of rows that halves its resolution whenever it is full.
# Row 0 is the first sample. Each later row sums up the samples since the row before.

from libc.math cimport NAN, fmaxf
from libc.stdint cimport int64_t, uint32_t, uint64_t


ctypedef struct cell_t:
    double value  # Joules so far for an energy counter, and otherwise the row's mean.
    float peak
    uint32_t gaps


ctypedef struct timeline_t:
    uint64_t rows
    uint64_t capacity  # Odd: row 0, and pairs.
    uint64_t samples_per_row
    uint64_t samples_in_row  # Those in the row that is being filled.
    uint64_t columns


cdef inline size_t row_bytes(size_t columns) noexcept nogil:
    return sizeof(int64_t) + columns * sizeof(cell_t)


cdef inline int64_t *row_time(timeline_t *timeline, uint64_t row) noexcept nogil:
    return <int64_t *>(<char *>(timeline + 1) + row * row_bytes(timeline.columns))


cdef inline cell_t *row_cells(timeline_t *timeline, uint64_t row) noexcept nogil:
    return <cell_t *>(row_time(timeline, row) + 1)


cdef inline cell_t merge(
    account_t *account, cell_t early, uint64_t early_samples, cell_t late, uint64_t late_samples
) noexcept nogil:
    cdef double early_good = early_samples - early.gaps, late_good = late_samples - late.gaps
    if not is_meter(account):
        if not late_good:
            late.value = early.value
        elif early_good:
            late.value += (early.value - late.value) * early_good / (early_good + late_good)
    late.peak = fmaxf(early.peak, late.peak)
    late.gaps += early.gaps
    return late


cdef inline cell_t latest_cell(account_t *account, bint is_first) noexcept nogil:
    cdef cell_t cell
    cell.value = account.level if has_level(account) else NAN
    cell.peak = <float>cell.value
    cell.gaps = account.outcome == FAILED or not (is_first or has_level(account))
    if is_meter(account) and account.outcome != FAILED:
        cell.value = account.integral
    return cell


cdef void halve(timeline_t *timeline, account_t *accounts) noexcept nogil:
    cdef uint64_t row, column, weight = timeline.samples_per_row
    cdef uint64_t rows = (timeline.capacity + 1) // 2
    for row in range(1, rows):
        for column in range(timeline.columns):
            row_cells(timeline, row)[column] = merge(
                &accounts[column],
                row_cells(timeline, 2 * row - 1)[column], weight,
                row_cells(timeline, 2 * row)[column], weight,
            )
        row_time(timeline, row)[0] = row_time(timeline, 2 * row)[0]
    timeline.samples_per_row *= 2
    store_u64(timeline.rows, rows)


cdef inline void record(
    timeline_t *timeline, account_t *accounts, int64_t now_ns, bint is_last
) noexcept nogil:
    cdef cell_t *cells = row_cells(timeline, timeline.rows)
    cdef cell_t cell
    cdef uint64_t column
    for column in range(timeline.columns):
        cell = latest_cell(&accounts[column], timeline.rows == 0)
        if timeline.samples_in_row:
            cell = merge(&accounts[column], cells[column], timeline.samples_in_row, cell, 1)
        cells[column] = cell
    row_time(timeline, timeline.rows)[0] = now_ns
    timeline.samples_in_row += 1
    if timeline.rows and timeline.samples_in_row < timeline.samples_per_row and not is_last:
        return
    timeline.samples_in_row = 0
    # The count moves last, because a reader believes every row below it.
    store_u64(timeline.rows, timeline.rows + 1)
    if timeline.rows == timeline.capacity and not is_last:
        halve(timeline, accounts)
