# Readers that are made of two others.

cimport cython
from libc.errno cimport ENODATA
from libc.stdint cimport int64_t


@cython.internal
cdef class PairReader(Reader):
    cdef Reader first, second

    cdef void finish(self) noexcept nogil:
        self.first.finish()
        self.second.finish()


@cython.final
cdef class ProductReader(PairReader):
    def __init__(self, Reader first not None, Reader second not None):
        self.first, self.second = first, second

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int64_t factor = 0
        cdef int error = self.first.fetch(raw) or self.second.fetch(&factor)
        return error if error else to_raw(<double>raw[0] * factor, raw)


@cython.final
cdef class CheckedReader(PairReader):
    """A value that holds only while its status is from `lowest` to `highest`."""

    cdef int64_t lowest, highest

    def __init__(self, Reader value not None, Reader status not None, lowest, highest):
        self.first, self.second = value, status
        self.lowest, self.highest = lowest, highest

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef int64_t status = 0
        cdef int error = self.first.fetch(raw) or self.second.fetch(&status)
        return error if error else 0 if self.lowest <= status <= self.highest else ENODATA
