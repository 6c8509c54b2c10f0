# A stream's file in the spool: header, accounts, charges, moments and timeline.

cimport cython
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef enum:
    FEWEST_ROWS = 9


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


@cython.internal
cdef class Ledger:
    """Books the readings that a Stream takes, and gives their sums."""

    cdef Memory spool
    cdef Charger charger
    cdef Moments moments
    cdef size_t columns, capacity
    cdef header_t *header
    cdef account_t *accounts
    cdef timeline_t *timeline
    cdef moneq_live *live
    cdef list charged  # The columns of the power and energy sensors, and then those of events.
    cdef bint has_ticked  # Only then do its counters have a power to show.

    def __init__(
        self, path, tuple channels, Clocks clocks, int64_t interval_ns, size_t timeline_bytes,
        uint64_t samples_per_row, uint32_t slot, bint exists, int64_t refresh_ns,
        double resolution_j,
    ):
        cdef size_t column
        self.columns = len(channels)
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
            for column in range(self.columns):
                self.accounts[column] = (<Channel>channels[column]).account
        for place, charged in enumerate(self.charged):
            self.charger.accounts[place] = &self.accounts[<size_t>charged]
        self.live, self.capacity = clocks.live(slot), rows

    @cython.final
    cdef inline void book(self, input_t *inputs, int64_t now_ns, bint is_last) noexcept nogil:
        cdef size_t column
        for column in range(self.columns):
            advance_at_tick(
                &self.accounts[column], &inputs[column].reading, now_ns, self.header.interval_ns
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

    @cython.final
    cdef inline void pass_over(self, int64_t now_ns) noexcept nogil:
        """The same scan again is no time of zero energy. The next one answers for it."""
        cdef size_t column
        self.header.stale_ns = max(self.header.stale_ns, now_ns - self.header.latest_ns)
        for column in range(self.columns):
            if self.accounts[column].is_counter and self.accounts[column].outcome != FAILED:
                stand_still(&self.accounts[column], now_ns)

    @cython.final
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

    @cython.final
    cdef void book_edge(self, input_t *inputs, int64_t now_ns, int64_t asked_ns) noexcept nogil:
        """It is only for charging, so the timeline keeps its even rows."""
        cdef account_t *account
        cdef bint has_news = False
        cdef size_t column
        for column in range(self.columns):
            account = &self.accounts[column]
            if account.outcome != FAILED:
                account.outcome = DEFERRED
            if inputs[column].has_news:
                advance_at_edge(account, &inputs[column].reading, now_ns, self.header.interval_ns)
            has_news |= account.outcome == ADVANCED
        if has_news:
            self.charger.charge(now_ns)
            self.moments.add(self.charger, now_ns, asked_ns, False)
            self.header.latest_ns = now_ns
            self.end_sample()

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
