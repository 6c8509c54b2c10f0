# Readers that are made of others.


cdef enum:
    MAX_HELD_RATE_NS = 100000000


@cython.internal
cdef class PairReader(Reader):
    cdef Reader first, second

    cdef void finish(self) noexcept nogil:
        self.first.finish()
        self.second.finish()


@cython.final
cdef class ProductReader(PairReader):
    """Multiplies two readings, such as a voltage and a current."""

    def __init__(self, Reader first not None, Reader second not None):
        self.first, self.second = first, second

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int64_t factor = 0
        cdef int error = self.first.fetch(raw) or self.second.fetch(&factor)
        return error if error else to_raw(<double>raw[0] * factor, raw)


@cython.final
cdef class CheckedReader(PairReader):
    """Reads a value that holds only while its status is from `lowest` to `highest`."""

    cdef int64_t lowest, highest

    def __init__(self, Reader value not None, Reader status not None, lowest, highest):
        self.first, self.second = value, status
        self.lowest, self.highest = lowest, highest

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int64_t status = 0
        cdef int error = self.first.fetch(raw) or self.second.fetch(&status)
        if error:
            return error
        return 0 if self.lowest <= status <= self.highest else ENODATA


@cython.final
cdef class FreshReader(PairReader):
    """Reads a cached value, which holds only while its time stamp keeps changing."""

    cdef int64_t max_age_ns, stamp, changed_ns

    def __init__(self, Reader value not None, Reader stamp not None, int64_t max_age_ns):
        self.first, self.second, self.max_age_ns = value, stamp, max_age_ns

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int64_t stamp = 0, now_ns = moneq_now_ns()
        cdef int error = self.first.fetch(raw) or self.second.fetch(&stamp)
        if error:
            return error
        if stamp != self.stamp or not self.changed_ns:
            self.stamp, self.changed_ns = stamp, now_ns
        return ENODATA if now_ns - self.changed_ns > self.max_age_ns else 0


@cython.final
cdef class MeanReader(Reader):
    """Gives the mean of those files that can be read."""

    cdef list readers
    cdef Memory memory
    cdef size_t count

    def __init__(self, readers):
        self.readers = [<TextReader?>reader for reader in readers]
        self.count = len(self.readers)
        self.memory = Memory(self.count * sizeof(void *))
        for i, reader in enumerate(self.readers):
            (<void **>self.memory.start)[<size_t>i] = <void *>reader

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int64_t one = 0, good = 0
        cdef double total = 0
        cdef size_t i
        for i in range(self.count):
            if not (<Reader>(<void **>self.memory.start)[i]).fetch(&one) and one > 0:
                total, good = total + one, good + 1
        return to_raw(total / good, raw) if good else ENODATA


@cython.final
cdef class ElementReader(PairReader):
    """Reads one of the 64-bit integers that run from `offset` to the end of a call's memory."""

    cdef const int64_t *array
    cdef int64_t capacity

    def __init__(
        self, CallSnapshot call not None, size_t offset, FieldReader index not None,
        FieldReader count not None,
    ):
        if offset % 8 or offset > call.memory.size or index.snapshot is not call:
            raise ValueError("the array lies outside the memory of its index's call")
        self.first, self.second = index, count
        self.array = <int64_t *>(call.memory.start + offset)
        self.capacity = (call.memory.size - offset) // 8

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int64_t index = 0, count = 0
        cdef int error = self.first.fetch(&index) or self.second.fetch(&count)
        if error or not 0 <= index < min(count, self.capacity):
            return error or ENODATA
        raw[0] = self.array[index]
        return 0


@cython.final
cdef class RateReader(PairReader):
    """Gives counts per second between a counter's latest two updates, by the device's own clock.

    Our ticks straddle none, one or two updates, so by our clock the rate would jump about.
    """

    cdef double tick_ns
    cdef int64_t count, stamp, moved_ns, rate

    def __init__(self, Reader counter not None, Reader clock not None, double tick_ns):
        self.first, self.second, self.tick_ns = counter, clock, tick_ns

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int64_t count = 0, stamp = 0, now_ns = moneq_now_ns()
        cdef double span_ns = now_ns - self.moved_ns
        cdef int error = self.first.fetch(&count)
        if error:
            return error
        if self.second.fetch(&stamp):
            stamp = 0
        if self.moved_ns and count == self.count:
            raw[0] = self.rate if span_ns < MAX_HELD_RATE_NS else 0
            return 0
        if 0 < self.stamp < stamp:
            span_ns = (stamp - self.stamp) * self.tick_ns
        if count < self.count:
            error = ENODATA
        elif self.moved_ns:
            error = to_raw(<double>(count - self.count) * NS_PER_S / span_ns, &self.rate)
        self.count, self.stamp, self.moved_ns, raw[0] = count, stamp, now_ns, self.rate
        return error
