# What the meter of a node or module reads beyond the sensors inside it.
#
# Those are often faster, and have owners of their own, so only this remainder goes by the meter.
# They may be in any stream, and pass on their joules through the timer file.


ctypedef struct whole_t:
    size_t column
    uint8_t has_part[MONEQ_MAX_PARTS]
    double left_j  # What the parts left of the meter's joules when it last had news,
    int64_t read_ns  # and when that was.
    accumulator_t remainder  # Only its outcome and its rate are kept.


@cython.final
@cython.internal
cdef class Remainders:
    """`part_slots` has the slot of each column that is a part. `wholes` has each meter's slots."""

    cdef Arrays arrays
    cdef double *parts_j
    cdef int *slots  # By column, or -1.
    cdef whole_t *wholes
    cdef size_t columns, whole_count
    cdef int64_t refresh_ns

    def __init__(
        self, RegionTimers timers, size_t columns, dict part_slots, dict wholes, int64_t refresh_ns
    ):
        cdef size_t column, place
        self.arrays, self.parts_j = timers.arrays, timers.node.parts_j
        self.whole_count = len(wholes)
        self.slots = <int *>self.arrays.new(columns, sizeof(int))
        self.wholes = <whole_t *>self.arrays.new(len(wholes), sizeof(whole_t))
        self.columns, self.refresh_ns = columns if part_slots else 0, refresh_ns
        for column in range(self.columns):
            self.slots[column] = min(part_slots.get(column, -1), MONEQ_MAX_PARTS - 1)
        for place, (column, slots) in enumerate(wholes.items()):
            self.wholes[place].column = column
            for slot in slots:
                self.wholes[place].has_part[<size_t>slot % MONEQ_MAX_PARTS] = True

    cdef inline void advance(self, accumulator_t *sensors, bint is_last) noexcept nogil:
        cdef size_t column, place
        for column in range(self.columns):
            if self.slots[column] >= 0:
                self.parts_j[self.slots[column]] = sensors[column].integral
        for place in range(self.whole_count):
            self.advance_whole(&self.wholes[place], &sensors[self.wholes[place].column], is_last)

    cdef void advance_whole(
        self, whole_t *whole, accumulator_t *meter, bint is_last
    ) noexcept nogil:
        cdef double left_j = meter.integral
        cdef int64_t span_ns = max(meter.read_ns - whole.read_ns, 1)
        cdef size_t slot
        whole.remainder.outcome = meter.outcome
        # Between two of the meter's updates, the remainder would cancel what the parts resolve.
        cdef bint has_news = meter.rate != 0
        if not meter.is_counter:
            has_news = span_ns >= self.refresh_ns * 3 // 4
        if meter.outcome == ADVANCED and not (has_news or is_last):
            whole.remainder.outcome = DEFERRED
        if is_pending(&whole.remainder):
            return
        for slot in range(<size_t>MONEQ_MAX_PARTS):
            if whole.has_part[slot]:
                left_j -= self.parts_j[slot]
        whole.remainder.rate = (left_j - whole.left_j) * NS_PER_S / span_ns
        whole.left_j, whole.read_ns = left_j, meter.read_ns


MAX_PARTS = MONEQ_MAX_PARTS
