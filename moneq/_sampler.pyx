"""The sampler: one thread, SIGALRM timer and preallocated array for each group of sensors.

Nothing that a sample runs takes the GIL or allocates memory, unless a vendor's library or a
plug-in's Python function does.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.math cimport INFINITY, NAN
from libc.signal cimport SIGALRM
from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.signal cimport SIG_SETMASK, sigaddset, sigemptyset, sigfillset, sigset_t
from posix.unistd cimport usleep

include "_sampler_parts/system.pxi"
include "_sampler_parts/timers.pxi"
include "_sampler_parts/readers.pxi"
include "_sampler_parts/snapshots.pxi"
include "_sampler_parts/calls.pxi"
include "_sampler_parts/compounds.pxi"
include "_sampler_parts/job.pxi"
include "_sampler_parts/events.pxi"
include "_sampler_parts/accounts.pxi"
include "_sampler_parts/models.pxi"
include "_sampler_parts/inputs.pxi"
include "_sampler_parts/timeline.pxi"
include "_sampler_parts/exporting.pxi"
include "_sampler_parts/clocks.pxi"
include "_sampler_parts/charging.pxi"
include "_sampler_parts/moments.pxi"
include "_sampler_parts/edges.pxi"


cdef enum:
    FEWEST_ROWS = 9
    # Nothing bridges a failure of the first or the last read, so those are tried again.
    BOUND_TRIES = 5
    BOUND_PAUSE_US = 200
    BOUND_RETRY_NS = 10000000
    SLOW_READS_NS = 1000000
    LONGEST_USUAL_READS_NS = 500000000
    AWAITING_PAUSE_US = 50


ctypedef struct header_t:
    int64_t interval_ns
    int64_t first_ns
    int64_t latest_ns
    uint64_t samples
    uint64_t missed_ticks
    int64_t stale_ns  # The longest time for which the device repeated one scan.
    uint32_t is_ending


@cython.final
cdef class Channel:
    """One sensor of a stream. Its raw numbers times `scale` are in the sensor's unit."""

    cdef Reader reader
    cdef account_t account

    def __init__(
        self, Reader reader not None, *, double scale, bint is_counter, bint is_energy,
        bint counted=False, wraps_at=None, double lowest=-INFINITY, double highest=INFINITY,
        may_wrap_at=None, bint is_events=False, bint is_mean=False,
    ):
        self.reader = reader
        self.account.scale, self.account.counted = scale, counted
        self.account.is_counter, self.account.is_energy = is_counter, is_energy
        self.account.is_events, self.account.is_mean = is_events, is_mean
        self.account.top = wraps_at - 1 if wraps_at else 0
        self.account.possible_top = may_wrap_at - 1 if may_wrap_at else 0
        self.account.lowest, self.account.highest = lowest, highest
        self.account.peak = NAN

    def accepts(self, int64_t raw):
        return is_valid(&self.account, raw)


def bytes_per_row(size_t channels):
    return row_bytes(channels)


@cython.final
cdef class Stream:
    """Samples `channels` into a new file at `path`: header, accounts, charges, moments, timeline.

    A failing sensor rests for up to `longest_rest` ticks. `reusable_ns` is for a stream with no
    counter: if its reads are slow, those younger than this serve as the last sample. `slot` is
    its place in the node's live total. `refresh_ns` and `resolution_j` are the steps of its power
    and energy sensors. If they have a counter that is fast enough, tags can ask for samples.

    If the file `exists`, another process made it with the same arguments. Either can then sample,
    and both see the sums.
    """

    cdef Memory spool, scratch
    cdef tuple channels
    cdef Charger charger
    cdef Moments moments
    cdef Listener listener  # None unless tags can ask for samples.
    cdef size_t columns, capacity
    cdef input_t *inputs
    cdef header_t *header
    cdef account_t *accounts
    cdef timeline_t *timeline
    cdef moneq_live *live
    cdef list charged  # The columns of the power and energy sensors, and then those of events.
    cdef uint64_t longest_rest
    cdef int64_t reusable_ns
    cdef int64_t bound_ns  # When it was told to start, and then when to stop.
    cdef int64_t reads_began_ns  # 0 between samples.
    cdef int64_t reads_ended_ns, reads_ns, slowest_reads_ns
    cdef readonly int thread_id
    cdef pthread_t thread
    cdef sem_t has_begun, has_ended
    cdef bint is_running
    cdef bint has_ticked  # Only then do its counters have a power to show.
    cdef uint32_t must_stop
    cdef int timer_error

    def __init__(
        self, path, channels, Clocks clocks not None, *,
        int64_t interval_ns, size_t timeline_bytes, uint64_t samples_per_row=1,
        uint64_t longest_rest=0, int64_t reusable_ns=0, uint32_t slot=0, bint exists=False,
        int64_t refresh_ns=0, double resolution_j=0,
    ):
        cdef Channel channel
        self.longest_rest, self.reusable_ns = longest_rest, reusable_ns
        self.channels = tuple(channels)
        self.columns = len(self.channels)
        cdef size_t rows = max(timeline_bytes // row_bytes(self.columns), <size_t>FEWEST_ROWS)
        rows -= 1 - rows % 2
        self.charged = [i for i in range(self.columns) if (<Channel?>channels[i]).account.is_energy]
        cdef size_t energy_columns = len(self.charged)
        self.charged += [i for i in range(self.columns) if (<Channel>channels[i]).account.is_events]
        cdef size_t cells = MONEQ_MAX_REGIONS * len(self.charged)
        cdef size_t moment_bytes = sizeof(moments_t) if energy_columns else 0
        self.spool = Memory(
            sizeof(header_t) + self.columns * sizeof(account_t) + cells * sizeof(charge_t)
            + moment_bytes + sizeof(timeline_t) + rows * row_bytes(self.columns),
            path, exists,
        )
        self.header = <header_t *>self.spool.start
        self.accounts = <account_t *>(self.header + 1)
        refresh_ns = refresh_ns or interval_ns
        self.charger = Charger(clocks, len(self.charged), interval_ns, refresh_ns)
        self.charger.energy_columns = energy_columns
        self.charger.charges = <charge_t *>(self.accounts + self.columns)
        self.moments = Moments(interval_ns, refresh_ns, resolution_j)
        self.moments.sums = <moments_t *>(self.charger.charges + cells)
        self.timeline = <timeline_t *>(<char *>self.moments.sums + moment_bytes)
        if not exists:
            self.header.interval_ns = interval_ns
            self.timeline.capacity, self.timeline.columns = rows, self.columns
            self.timeline.samples_per_row = samples_per_row
        self.live, self.capacity = clocks.live(slot), rows

        self.scratch = Memory(self.columns * sizeof(input_t))
        self.inputs = <input_t *>self.scratch.start
        for column, channel in enumerate(self.channels):
            self.inputs[column].reader = <void *>channel.reader
            if not exists:
                self.accounts[column] = channel.account
            if is_meter(&channel.account) and 2 * refresh_ns <= interval_ns:
                self.listener = Listener(clocks, slot, interval_ns, refresh_ns)
        if self.listener is not None and not exists:
            self.listener.enrol()
        for place, column in enumerate(self.charged):
            self.charger.accounts[place] = &self.accounts[<size_t>column]
        sem_init(&self.has_begun, 0, 0)
        sem_init(&self.has_ended, 0, 0)

    cdef inline bint read_inputs(self) noexcept nogil:
        """Returns whether any of them has news."""
        cdef bint has_news = False
        cdef size_t column
        for column in range(self.columns):
            has_news |= poll(&self.inputs[column], &self.accounts[column], self.longest_rest)
        for column in range(self.columns):
            (<Reader>self.inputs[column].reader).finish()
        return has_news

    cdef inline int64_t end_reads(self) noexcept nogil:
        cdef int64_t now_ns = moneq_now_ns()
        self.reads_ended_ns = now_ns
        self.reads_ns, self.reads_began_ns = now_ns - self.reads_began_ns, 0
        if self.slowest_reads_ns < self.reads_ns <= LONGEST_USUAL_READS_NS:
            self.slowest_reads_ns = self.reads_ns
        return now_ns

    cdef inline void book(self, int64_t now_ns, bint is_last) noexcept nogil:
        cdef size_t column
        for column in range(self.columns):
            advance_at_tick(
                &self.accounts[column], &self.inputs[column].reading,
                now_ns, self.header.interval_ns,
            )
        if self.charger.columns:
            self.charger.charge(now_ns)
        if self.charger.energy_columns:
            self.moments.add(self.charger, now_ns, 0, is_last)
        record(self.timeline, self.accounts, now_ns, is_last)
        if self.header.samples == 0:
            self.header.first_ns = now_ns
        else:
            self.has_ticked = True
        self.header.latest_ns = now_ns
        self.end_sample()

    cdef inline void pass_over(self, int64_t now_ns) noexcept nogil:
        """The same scan again is no time of zero energy. The next one answers for it."""
        cdef size_t column
        self.header.stale_ns = max(self.header.stale_ns, now_ns - self.header.latest_ns)
        for column in range(self.columns):
            if self.accounts[column].is_counter and self.accounts[column].outcome != FAILED:
                stand_still(&self.accounts[column], now_ns)

    cdef inline void end_sample(self) noexcept nogil:
        cdef double energy_j = 0, power_w = 0
        cdef bint lacks_rate = False
        cdef size_t column
        for column in range(self.charger.energy_columns):
            if self.charger.accounts[column].counted:
                energy_j += self.charger.accounts[column].integral
                power_w += self.charger.accounts[column].level
                lacks_rate |= self.charger.accounts[column].is_counter
        moneq_live_write(self.live, energy_j, power_w, lacks_rate and not self.has_ticked)
        store_u64(self.header.samples, self.header.samples + 1)

    cdef inline void sample(self, bint has_news, int64_t now_ns) noexcept nogil:
        if has_news:
            self.book(now_ns, False)
        else:
            self.pass_over(now_ns)
            self.end_sample()

    cdef void read_meters(self) noexcept nogil:
        cdef input_t *source
        cdef size_t column
        for column in range(self.columns):
            source = &self.inputs[column]
            source.has_news = (
                is_meter(&self.accounts[column]) and not source.failed_ticks
                and poll(source, &self.accounts[column], 0)
            )
        for column in range(self.columns):
            (<Reader>self.inputs[column].reader).finish()

    cdef void book_edge(self, int64_t now_ns) noexcept nogil:
        """It is only for charging, so the timeline keeps its even rows."""
        cdef account_t *account
        cdef bint has_news = False
        cdef size_t column
        for column in range(self.columns):
            account = &self.accounts[column]
            if account.outcome != FAILED:
                account.outcome = DEFERRED
            if self.inputs[column].has_news:
                advance_at_edge(
                    account, &self.inputs[column].reading, now_ns, self.header.interval_ns
                )
            has_news |= account.outcome == ADVANCED
        if has_news:
            self.charger.charge(now_ns)
            self.moments.add(self.charger, now_ns, self.listener.asked_ns(now_ns), False)
            self.header.latest_ns = now_ns
            self.end_sample()

    cdef void answer_tag(self) noexcept nogil:
        cdef int64_t now_ns = moneq_now_ns()
        if self.listener.accepts(now_ns, self.header.latest_ns):
            self.reads_began_ns = now_ns
            self.read_meters()
            now_ns = self.end_reads()
            if not (load_u32(self.must_stop) or load_u32(self.header.is_ending)):
                self.book_edge(now_ns)

    cdef bint read_insistently(self) noexcept nogil:
        cdef bint has_news = False, has_failure
        cdef size_t column
        cdef int _try
        for _try in range(BOUND_TRIES):
            for column in range(self.columns):
                self.inputs[column].rest_ticks = 0
            has_news |= self.read_inputs()
            has_failure = False
            for column in range(self.columns):
                has_failure |= not (
                    self.inputs[column].reading.is_good or self.accounts[column].is_mean
                )
            if not has_failure or moneq_now_ns() - self.reads_began_ns > BOUND_RETRY_NS:
                break
            usleep(BOUND_PAUSE_US)
        return has_news

    cdef void sample_last(self) noexcept nogil:
        cdef int64_t now_ns = moneq_now_ns()
        cdef bint has_news
        if self.reads_ns < SLOW_READS_NS or now_ns - self.reads_ended_ns >= self.reusable_ns:
            self.reads_began_ns = now_ns
            has_news = self.read_insistently()
            now_ns = self.end_reads()
            if not has_news:
                self.pass_over(now_ns)
        self.book(max(self.bound_date(now_ns), self.header.latest_ns + 1), True)

    cdef int64_t bound_date(self, int64_t now_ns) noexcept nogil:
        """Power is integrated over the run itself, however slow its first and last read are."""
        if self.reusable_ns and now_ns - self.bound_ns < LONGEST_USUAL_READS_NS:
            return self.bound_ns
        return now_ns

    cdef void run(self) noexcept nogil:
        cdef alarm_t timer
        cdef sigset_t signals
        cdef bint has_news, listens = self.listener is not None
        cdef int signal
        sigemptyset(&signals)
        sigaddset(&signals, SIGALRM)
        self.thread_id = syscall(SYS_gettid)
        self.reads_began_ns = moneq_now_ns()
        self.read_insistently()
        self.book(self.bound_date(self.end_reads()), False)
        self.timer_error = start_alarm(&timer, self.header.interval_ns)
        if listens:
            sigaddset(&signals, MONEQ_EDGE_SIGNAL)
            self.listener.begin(self.thread_id, self.reads_ended_ns)
        sem_post(&self.has_begun)
        while True:
            signal = await_signal(&signals, &self.header.missed_ticks)
            if load_u32(self.must_stop):
                break
            if signal != SIGALRM:
                self.answer_tag()
                continue
            self.reads_began_ns = moneq_now_ns()
            if listens:
                self.listener.renew(self.reads_began_ns)
            has_news = self.read_inputs()
            self.end_reads()
            if load_u32(self.must_stop):  # These reads ended after the run did.
                break
            if not load_u32(self.header.is_ending):
                self.sample(has_news, self.reads_ended_ns)
        self.sample_last()
        if not self.timer_error:
            timer_delete(timer)
        sem_post(&self.has_ended)

    def start(self, int64_t now_ns):
        """Starts the thread, which takes the first sample at once."""
        cdef sigset_t everything, before
        self.bound_ns = now_ns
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

    def announce_end(self):
        """Only the last sample is booked from now on, however late `stop` reaches the sampler."""
        store_u32(self.header.is_ending, 1)

    def stop(self, int64_t now_ns):
        """Has the thread take the last sample."""
        if self.is_running and not self.must_stop:
            self.bound_ns = now_ns
            store_u32(self.must_stop, 1)
            pthread_kill(self.thread, SIGALRM)

    def await_stop(self, double timeout_s):
        """Returns whether the last sample was taken in time."""
        if self.is_running and await_post(&self.has_ended, timeout_s):
            pthread_join(self.thread, NULL)
            self.is_running = False
            Py_DECREF(self)
        return not self.is_running

    def step(self, int64_t now_ns, bint is_asked=False):
        """Takes one sample dated `now_ns`, for a caller that keeps time in place of `start`."""
        if self.is_running or self.must_stop:
            raise RuntimeError("this stream has been started")
        if not is_asked:
            self.sample(self.read_inputs(), now_ns)
        elif self.listener is not None and self.listener.accepts(now_ns, self.header.latest_ns):
            self.read_meters()
            self.book_edge(now_ns)

    def reading_times(self):
        """The seconds that the reads in progress have taken, and the most that is usual."""
        cdef int64_t began_ns = self.reads_began_ns
        return (moneq_now_ns() - began_ns if began_ns else 0) * 1e-9, self.slowest_reads_ns * 1e-9

    cdef account_t *account(self, size_t column) except NULL:
        if column >= self.columns:
            raise IndexError(column)
        return &self.accounts[column]

    def set_counted(self, size_t column, bint counted):
        """Changes what the live total holds, from the next sample on."""
        self.account(column).counted = counted

    def silence(self):
        """Takes its power out of the live total, once nothing samples it any more."""
        moneq_live_write(self.live, self.live.energy_j, 0, False)

    def progress(self):
        return {
            "interval_ns": self.header.interval_ns,
            "first_ns": self.header.first_ns,
            "latest_ns": self.header.latest_ns,
            "samples": self.header.samples,
            "missed_ticks": self.header.missed_ticks,
            "stale_ns": self.header.stale_ns,
            "samples_per_row": self.timeline.samples_per_row,
        }

    def sums(self, size_t column):
        """`integral` is in joules for a power or energy sensor, and spans `covered_ns`."""
        cdef account_t *account = self.account(column)
        cdef int64_t unread_ns = self.header.latest_ns - account.read_ns
        return {
            "integral": account.integral,
            "peak": account.peak,
            "covered_ns": account.covered_ns,
            "deferred_ns": unread_ns if account.outcome == DEFERRED else 0,
            "gaps": account.gaps,
            "resets": account.resets,
            "latest": account.raw * account.scale if account.has_reading else NAN,
            "level": account.level,
            "still_ns": account.still_ns,
            "resumed": account.resumed,
        }

    def charge(self, size_t region, size_t column):
        """A region's joules or events, and its own, each rank charged the sensor's whole."""
        if region >= MONEQ_MAX_REGIONS:
            raise IndexError(region)
        cdef size_t place = self.charged.index(column)
        cdef charge_t *charge = &self.charger.charges[region * self.charger.columns + place]
        return charge.energy_j, charge.self_j

    def blur(self, size_t region):
        return self.kept_moments().blur(region)

    def fitted(self):
        return self.kept_moments().fitted()

    cdef Moments kept_moments(self):
        if not self.charger.energy_columns:
            raise ValueError("this stream has no power or energy sensor")
        return self.moments

    cdef size_t rows_in_use(self) noexcept:
        # A library that crashed in the sampling process may have written anything there.
        cdef size_t rows = load_u64(self.timeline.rows)
        return min(rows + (self.timeline.samples_in_row != 0), self.capacity)

    @property
    def row_count(self):
        """With the row that is being filled."""
        return self.rows_in_use()

    def export(self, int64_t origin_ns=0, size_t stride=1):
        """The timeline's seconds, values, peaks and gaps, with each `stride` rows made one."""
        return export_rows(
            self.timeline, self.accounts, self.rows_in_use(), self.columns,
            max(stride, <size_t>1), origin_ns,
        )


cdef void *run_stream(void *stream) noexcept nogil:
    (<Stream>stream).run()
    return NULL


cdef bint await_post(sem_t *semaphore, double timeout_s) noexcept:
    """sem_timedwait goes by the wall clock, which may be set back meanwhile."""
    cdef int64_t until_ns = moneq_now_ns() + <int64_t>(timeout_s * NS_PER_S)
    with nogil:
        while sem_trywait(semaphore) != 0:
            if moneq_now_ns() >= until_ns:
                return False
            usleep(AWAITING_PAUSE_US)
    return True
