"""The sampler: one thread, SIGALRM timer and preallocated array for each back end.

Nothing that a sample runs takes the GIL or allocates memory.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.errno cimport EINTR, errno
from libc.math cimport INFINITY, NAN
from libc.signal cimport SIGALRM
from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.signal cimport SIG_SETMASK, sigaddset, sigemptyset, sigfillset, sigset_t
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec
from posix.unistd cimport usleep

include "_sampler_parts/system.pxi"
include "_sampler_parts/timers.pxi"
include "_sampler_parts/readers.pxi"
include "_sampler_parts/job.pxi"
include "_sampler_parts/accounts.pxi"
include "_sampler_parts/timeline.pxi"
include "_sampler_parts/clocks.pxi"
include "_sampler_parts/charging.pxi"


cdef enum:
    FEWEST_ROWS = 9
    # Nothing bridges a failure of the first or the last read, so those are tried again.
    EDGE_TRIES = 5
    EDGE_PAUSE_US = 200


ctypedef struct header_t:
    int64_t interval_ns
    int64_t first_ns
    int64_t latest_ns
    uint64_t samples
    uint64_t missed_ticks


ctypedef struct input_t:
    void *reader
    int64_t raw
    bint was_read


@cython.final
cdef class Channel:
    """One sensor of a stream. Its raw numbers times `scale` are in the sensor's unit."""

    cdef Reader reader
    cdef account_t account

    def __init__(
        self, Reader reader not None, *, double scale, bint is_counter, bint is_energy,
        bint counted=False, wraps_at=None, double lowest=-INFINITY, double highest=INFINITY,
    ):
        self.reader = reader
        self.account.scale, self.account.counted = scale, counted
        self.account.is_counter, self.account.is_energy = is_counter, is_energy
        self.account.top = wraps_at - 1 if wraps_at else 0
        self.account.lowest, self.account.highest = lowest, highest
        self.account.peak = NAN


def bytes_per_row(size_t channels):
    return row_bytes(channels)


@cython.final
cdef class Stream:
    """Samples `channels` into a new file at `path`: header, accounts, charges, timeline."""

    cdef Memory spool, scratch
    cdef tuple channels
    cdef Charger charger
    cdef size_t columns
    cdef input_t *inputs
    cdef header_t *header
    cdef account_t *accounts
    cdef timeline_t *timeline
    cdef moneq_live *live
    cdef bint charges_regions
    cdef pthread_t thread
    cdef sem_t has_begun, has_ended
    cdef bint is_running
    cdef uint32_t must_stop
    cdef int timer_error

    def __init__(
        self, path, channels, Clocks clocks not None, *,
        int64_t interval_ns, size_t timeline_bytes, uint64_t samples_per_row=1,
    ):
        self.channels = tuple(channels)
        self.columns = len(self.channels)
        cdef size_t rows = max(timeline_bytes // row_bytes(self.columns), <size_t>FEWEST_ROWS)
        rows -= 1 - rows % 2
        cdef size_t cells = MONEQ_MAX_REGIONS * self.columns
        self.spool = Memory(
            sizeof(header_t) + self.columns * sizeof(account_t) + cells * sizeof(charge_t)
            + sizeof(timeline_t) + rows * row_bytes(self.columns),
            path,
        )
        self.header = <header_t *>self.spool.start
        self.header.interval_ns = interval_ns
        self.accounts = <account_t *>(self.header + 1)
        self.charger = Charger(clocks, self.columns)
        self.charger.charges = <charge_t *>(self.accounts + self.columns)
        self.timeline = <timeline_t *>(self.charger.charges + cells)
        self.timeline.capacity, self.timeline.columns = rows, self.columns
        self.timeline.samples_per_row = samples_per_row
        self.live = clocks.claim_live()

        self.scratch = Memory(self.columns * sizeof(input_t))
        self.inputs = <input_t *>self.scratch.start
        cdef Channel channel
        for column, channel in enumerate(self.channels):
            self.inputs[column].reader = <void *>channel.reader
            self.accounts[column] = channel.account
            self.charges_regions |= channel.account.is_energy
        sem_init(&self.has_begun, 0, 0)
        sem_init(&self.has_ended, 0, 0)

    cdef inline bint read_inputs(self) noexcept nogil:
        """Returns whether every read was good."""
        cdef bint all_read = True
        cdef input_t *source
        cdef size_t column
        for column in range(self.columns):
            source = &self.inputs[column]
            source.was_read = (
                (<Reader>source.reader).fetch(&source.raw) == 0
                and is_valid(&self.accounts[column], source.raw)
            )
            all_read &= source.was_read
        return all_read

    cdef inline void book(self, int64_t now_ns, bint is_last) noexcept nogil:
        cdef double energy_j = 0, power_w = 0
        cdef account_t *account
        cdef size_t column
        for column in range(self.columns):
            account = &self.accounts[column]
            advance(
                account, self.inputs[column].was_read, self.inputs[column].raw,
                now_ns, self.header.interval_ns,
            )
            if account.counted:
                energy_j += account.integral
                power_w += account.level
        if self.charges_regions:
            self.charger.charge(self.accounts, now_ns)
        record(self.timeline, self.accounts, now_ns, is_last)
        moneq_live_write(self.live, energy_j, power_w)
        if self.header.samples == 0:
            self.header.first_ns = now_ns
        self.header.latest_ns = now_ns
        store_u64(self.header.samples, self.header.samples + 1)

    cdef void sample_edge(self, bint is_last) noexcept nogil:
        cdef int tries = 1
        while not self.read_inputs() and tries < EDGE_TRIES:
            usleep(EDGE_PAUSE_US)
            tries += 1
        self.book(moneq_now_ns(), is_last)

    cdef void run(self) noexcept nogil:
        cdef alarm_t timer
        cdef sigset_t alarm
        sigemptyset(&alarm)
        sigaddset(&alarm, SIGALRM)
        self.sample_edge(False)
        self.timer_error = start_alarm(&timer, self.header.interval_ns)
        sem_post(&self.has_begun)
        while True:
            self.header.missed_ticks += await_alarm(&alarm)
            if load_u32(self.must_stop):
                break
            self.read_inputs()
            self.book(moneq_now_ns(), False)
        self.sample_edge(True)
        if not self.timer_error:
            timer_delete(timer)
        sem_post(&self.has_ended)

    def start(self):
        """Starts the thread, which takes the first sample at once."""
        cdef sigset_t everything, before
        sigfillset(&everything)
        pthread_sigmask(SIG_SETMASK, &everything, &before)
        cdef int error = pthread_create(&self.thread, NULL, run_stream, <void *>self)
        pthread_sigmask(SIG_SETMASK, &before, NULL)
        if error:
            fail(error)
        self.is_running = True
        Py_INCREF(self)  # The thread's own reference: a read may block for ever.

    def await_start(self, double timeout_s):
        """Returns whether the first sample was taken in time."""
        cdef bint has_begun = await_post(&self.has_begun, timeout_s)
        if has_begun and self.timer_error:
            fail(self.timer_error)
        return has_begun

    def stop(self):
        """Has the thread take the last sample."""
        if self.is_running and not self.must_stop:
            store_u32(self.must_stop, 1)
            pthread_kill(self.thread, SIGALRM)

    def await_stop(self, double timeout_s):
        """Returns whether the last sample was taken in time."""
        if self.is_running and await_post(&self.has_ended, timeout_s):
            pthread_join(self.thread, NULL)
            self.is_running = False
            Py_DECREF(self)
        return not self.is_running

    def step(self, int64_t now_ns):
        """Takes one sample dated `now_ns`, for a caller that keeps time in place of `start`."""
        if self.is_running or self.must_stop:
            raise RuntimeError("this stream has been started")
        self.read_inputs()
        self.book(now_ns, False)

    def progress(self):
        return {
            "interval_ns": self.header.interval_ns,
            "first_ns": self.header.first_ns,
            "latest_ns": self.header.latest_ns,
            "samples": self.header.samples,
            "missed_ticks": self.header.missed_ticks,
            "samples_per_row": self.timeline.samples_per_row,
        }

    def sums(self, size_t column):
        """`integral` is in joules for a power or energy sensor, and spans `covered_ns`."""
        if column >= self.columns:
            raise IndexError(column)
        cdef account_t *account = &self.accounts[column]
        return {
            "integral": account.integral,
            "peak": account.peak,
            "covered_ns": account.covered_ns,
            "gaps": account.gaps,
            "resets": account.resets,
        }

    def charge(self, size_t region, size_t column):
        """A region's joules and its own joules, each rank charged the sensor's whole power."""
        if region >= MONEQ_MAX_REGIONS or column >= self.columns:
            raise IndexError((region, column))
        cdef charge_t *charge = &self.charger.charges[region * self.columns + column]
        return charge.energy_j, charge.self_j

    def rows(self):
        """The timeline: for each row its time in ns, then a cell_t for each channel."""
        cdef size_t size = load_u64(self.timeline.rows) * row_bytes(self.columns)
        return (<char *>row_time(self.timeline, 0))[:size]


cdef void *run_stream(void *stream) noexcept nogil:
    (<Stream>stream).run()
    return NULL


cdef bint await_post(sem_t *semaphore, double timeout_s) noexcept:
    cdef timespec deadline
    cdef int result
    clock_gettime(CLOCK_REALTIME, &deadline)
    cdef int64_t ns = deadline.tv_nsec + <int64_t>(max(timeout_s, 0.0) * NS_PER_S)
    deadline.tv_sec += ns // NS_PER_S
    deadline.tv_nsec = ns % NS_PER_S
    with nogil:
        result = sem_timedwait(semaphore, &deadline)
        while result != 0 and errno == EINTR:
            result = sem_timedwait(semaphore, &deadline)
    return result == 0
