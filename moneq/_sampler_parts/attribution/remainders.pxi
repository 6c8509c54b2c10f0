# What the meter of a node or module reads beyond the sensors inside it.
#
# Those are often faster, and have owners of their own, so only this remainder goes by the meter.
# They may be in any stream, and pass on their joules through the timer file.


ctypedef struct whole_t:
    size_t column
    uint8_t has_part[MONEQ_MAX_PARTS]
    double parts_j  # As of the meter's latest reading.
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

    def __init__(self, RegionTimers timers, size_t columns, dict part_slots, dict wholes):
        cdef size_t column, place
        self.arrays, self.parts_j, self.whole_count = Arrays(), timers.node.parts_j, len(wholes)
        self.slots = <int *>self.arrays.new(columns, sizeof(int))
        self.wholes = <whole_t *>self.arrays.new(len(wholes), sizeof(whole_t))
        self.columns = columns if part_slots else 0
        for column in range(self.columns):
            self.slots[column] = min(part_slots.get(column, -1), MONEQ_MAX_PARTS - 1)
        for place, (column, slots) in enumerate(wholes.items()):
            self.wholes[place].column = column
            for slot in slots:
                self.wholes[place].has_part[<size_t>slot % MONEQ_MAX_PARTS] = True

    cdef inline void advance(self, accumulator_t *sensors) noexcept nogil:
        cdef size_t column, place
        for column in range(self.columns):
            if self.slots[column] >= 0:
                self.parts_j[self.slots[column]] = sensors[column].integral
        for place in range(self.whole_count):
            self.advance_whole(&self.wholes[place], &sensors[self.wholes[place].column])

    cdef void advance_whole(self, whole_t *whole, accumulator_t *meter) noexcept nogil:
        cdef double parts_j = 0
        cdef size_t slot
        whole.remainder.outcome = meter.outcome
        if is_pending(meter):
            return
        for slot in range(<size_t>MONEQ_MAX_PARTS):
            if whole.has_part[slot]:
                parts_j += self.parts_j[slot]
        whole.remainder.rate = meter.rate - (parts_j - whole.parts_j) * NS_PER_S / meter.span_ns
        whole.parts_j = parts_j


MAX_PARTS = MONEQ_MAX_PARTS
