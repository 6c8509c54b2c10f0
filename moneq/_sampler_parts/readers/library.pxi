# Readers of functions: those of a vendor's library, and a plug-in's Python callables.


cdef enum:
    MAX_ARGUMENTS = 6
    MAX_FINAL_CODES = 2

cdef double MAX_RAW = 9e18

# Every 64-bit Linux passes the first six integers and pointers in registers, and a function
# ignores those that it does not take. So one type serves them all.
ctypedef int (*function_t)(
    intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t
) noexcept nogil


ctypedef union number_t:
    uint8_t u8
    uint16_t u16
    uint32_t u32
    int32_t i32
    int64_t i64
    float f32
    double f64


cdef inline int to_raw(double value, int64_t *raw) noexcept nogil:
    if not fabs(value) < MAX_RAW:  # NaN too
        return EBADMSG
    raw[0] = llround(value)
    return 0


def is_loadable(name):
    """Returns whether the loader finds a library, and runs none of it."""
    path = fsencode(name)
    if dlopen(path, RTLD_LAZY | RTLD_NOLOAD) != NULL:
        return True
    cdef const char *error = dlerror()
    return error == NULL or not (<bytes>error).startswith(path + b": cannot open")


cdef class CallSnapshot(Snapshot):
    """Calls a C function that returns 0 on success, and writes its results to this call's memory.

    `pointers` are the places of the arguments that are offsets into that memory. With a
    `parent`, the first argument is the handle that the parent's call wrote. `free` is called
    with this call's own handle when the sample is over. After one of the `final_codes` the
    function is never called again.
    """

    cdef function_t function, free
    cdef intptr_t arguments[MAX_ARGUMENTS]
    cdef int final_codes[MAX_FINAL_CODES]
    cdef int final_error
    cdef CallSnapshot parent
    cdef bytes template_bytes
    cdef const char *template
    cdef Memory memory

    def __init__(
        self, size_t function, arguments, pointers, bytes memory not None,
        CallSnapshot parent=None, size_t free=0, final_codes=(),
    ):
        if len(arguments) > MAX_ARGUMENTS or len(memory) < 8:
            raise ValueError(f"a call takes up to {MAX_ARGUMENTS} arguments, and 8 bytes or more")
        if len(final_codes) > MAX_FINAL_CODES:
            raise ValueError(f"a call can have {MAX_FINAL_CODES} final codes")
        for place, code in enumerate(final_codes):
            self.final_codes[place] = code
        self.function, self.free, self.parent = <function_t>function, <function_t>free, parent
        self.template_bytes, self.memory = memory, Memory(len(memory))
        self.template = self.template_bytes
        for place, argument in enumerate(arguments):
            self.arguments[place] = argument
            if place in pointers:
                self.arguments[place] += <intptr_t>self.memory.start

    cdef inline intptr_t handle(self) noexcept nogil:
        return (<intptr_t *>self.memory.start)[0]

    cdef int capture(self) noexcept nogil:
        cdef int error
        if self.final_error:
            return self.final_error
        if self.parent is not None:
            error = self.parent.take()
            if error:
                return error
            self.arguments[0] = self.parent.handle()
        memcpy(self.memory.start, self.template, self.memory.size)
        return self.invoke()

    cdef inline int invoke(self) noexcept nogil:
        cdef intptr_t *args = self.arguments
        return self.check_code(self.function(args[0], args[1], args[2], args[3], args[4], args[5]))

    cdef inline int check_code(self, int error) noexcept nogil:
        """Returns a library's code as one below 0, and notes whether it is final."""
        cdef int place, negative = -error if error > 0 else error
        for place in range(MAX_FINAL_CODES):
            if error == self.final_codes[place]:
                self.final_error = negative
        return negative

    cdef void discard(self) noexcept nogil:
        if self.free != NULL and not self.error:
            self.free(self.handle(), 0, 0, 0, 0, 0)
        if self.parent is not None:
            self.parent.release()


@cython.final
cdef class WindowCallSnapshot(CallSnapshot):
    """Gets the means between two samples, whose handles go at `offset` in the call's memory.

    `take(device, sample)` takes one. Over a window that is too short, the last means hold.
    """

    cdef function_t take_sample
    cdef intptr_t device
    cdef intptr_t earlier, later
    cdef size_t offset
    cdef int64_t shortest_ns, taken_ns
    cdef int held_error

    def set_window(self, size_t take, size_t device, samples, size_t offset, int64_t shortest_ns):
        if offset % 8 or offset + 2 * sizeof(intptr_t) > self.memory.size:
            raise ValueError("the handles lie outside the call's memory")
        self.take_sample, self.device, self.offset = <function_t>take, device, offset
        self.earlier, self.later = samples
        self.shortest_ns, self.held_error = shortest_ns, ENODATA

    cdef int capture(self) noexcept nogil:
        cdef intptr_t *handles = <intptr_t *>(self.memory.start + self.offset)
        cdef bint is_long = self.taken_ns and moneq_now_ns() - self.taken_ns > self.shortest_ns
        if self.final_error or self.take_sample == NULL:
            return self.final_error or ENODATA
        cdef int error = self.check_code(self.take_sample(self.device, self.later, 0, 0, 0, 0))
        if error:
            return error
        self.taken_ns = moneq_now_ns()
        if is_long:
            memcpy(self.memory.start, self.template, self.memory.size)
            handles[0], handles[1] = self.earlier, self.later
            self.held_error = self.invoke()
        self.earlier, self.later = self.later, self.earlier
        return self.held_error


@cython.final
cdef class FieldReader(SnapshotReader):
    """Reads a number of a `struct` type from a call's memory. A real one is multiplied."""

    cdef const char *start
    cdef size_t size
    cdef char code
    cdef double multiplier

    def __init__(self, CallSnapshot call not None, size_t offset, str code, double multiplier=1):
        self.size = {"B": 1, "H": 2, "I": 4, "i": 4, "f": 4, "Q": 8, "q": 8, "d": 8}[code]
        if offset + self.size > call.memory.size:
            raise ValueError("the field lies outside the call's memory")
        self.snapshot, self.start = call, call.memory.start + offset
        self.code, self.multiplier = ord(code), multiplier

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef number_t number
        cdef int error = self.snapshot.take()
        if error:
            return error
        number.i64 = 0
        memcpy(&number, self.start, self.size)
        if self.code == c'f' or self.code == c'd':
            return to_raw((number.f32 if self.code == c'f' else number.f64) * self.multiplier, raw)
        raw[0] = (
            number.u8 if self.code == c'B'
            else number.u16 if self.code == c'H'
            else <int64_t>number.u32 if self.code == c'I'
            else <int64_t>number.i32 if self.code == c'i'
            else number.i64
        )
        return 0


@cython.final
cdef class CallableReader(Reader):
    """Calls a Python function. It is the only reader that takes the GIL."""

    cdef object function
    cdef object multiplier
    cdef object failure

    def __init__(self, function, multiplier):
        self.function, self.multiplier = function, multiplier

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        with gil:
            try:
                value = self.function()
                if isinstance(value, int):  # A double would round a large count.
                    raw[0] = value * self.multiplier
                    return 0
                self.failure = None
                return to_raw(<double>value * self.multiplier, raw)
            except BaseException as error:
                self.failure = error
                return EIO

    cdef int explain(self, int error) except -1:
        if isinstance(self.failure, OSError) and self.failure.strerror:
            raise self.failure
        if self.failure is not None:
            raise OSError(error, f"its function raised {self.failure!r}")
        return Reader.explain(self, error)
