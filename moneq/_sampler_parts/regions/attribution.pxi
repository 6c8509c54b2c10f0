# Charges each sample's energy to regions, by how far the ranks' clocks moved.
#
# The sums are over ranks, each charged the sensor's whole power. How many ranks
# share that power is known only when the run ends.

cimport cython
from libc.stdint cimport int64_t, uint32_t


cdef enum:
    # With fewer samples than this in a call, most of its energy is interpolated.
    STEPS_PER_LONG_CALL = 2
    FEWEST_REPEATS = 4

SAMPLES_PER_CALL = STEPS_PER_LONG_CALL


ctypedef struct charge_t:
    double energy_j
    double self_j


ctypedef struct movement_t:
    times_t times
    uint32_t ranks
    double running  # How many had it as their latest region during the sensor's lag.
    bint is_short  # On one of them, it has had many calls that were too short to resolve.
    bint is_listed  # In `moved`, for this sample.
    bint is_known  # In `known`, for good.


cdef inline void add_charge(charge_t *charge, times_t *times, double watts) noexcept nogil:
    charge.energy_j += watts * times.inside_ns * (1.0 / NS_PER_S)
    charge.self_j += watts * times.self_ns * (1.0 / NS_PER_S)


cdef inline double share_before(double age_ns, double refresh_ns) noexcept nogil:
    """A reading is up to `refresh_ns` old. This much of that lag precedes an event of this age."""
    cdef double rest = 1 - max(age_ns, 0) / refresh_ns
    return rest * rest if rest > 0 else 0


@cython.final
@cython.internal
cdef class Charger:
    cdef Scanner scanner
    cdef Memory memory
    cdef size_t columns
    cdef size_t energy_columns  # The first ones. The rest count events, and are charged alike.
    cdef account_t **accounts  # By column.
    cdef charge_t *charges  # By region and column, in the spool.
    cdef times_t *owed  # Likewise: the time that a failing sensor has yet to answer for.
    cdef int64_t *is_owing  # By column.
    cdef movement_t *movements  # By region.
    cdef uint32_t moved_count
    cdef uint32_t known_count
    cdef double long_call_ns, refresh_ns
    cdef bint was_held_up  # The clocks were read well after the sensors.
    cdef uint32_t moved[MONEQ_MAX_REGIONS]
    cdef uint32_t known[MONEQ_MAX_REGIONS]

    def __init__(self, Clocks clocks, size_t columns, int64_t interval_ns, int64_t refresh_ns):
        self.scanner, self.columns = Scanner(clocks), columns
        self.long_call_ns = STEPS_PER_LONG_CALL * max(interval_ns, refresh_ns)
        self.refresh_ns = refresh_ns
        per_region = sizeof(movement_t) + columns * sizeof(times_t)
        per_column = sizeof(account_t *) + sizeof(int64_t)
        self.memory = Memory(MONEQ_MAX_REGIONS * per_region + columns * per_column)
        self.accounts = <account_t **>self.memory.start
        self.is_owing = <int64_t *>(self.accounts + columns)
        self.movements = <movement_t *>(self.is_owing + columns)
        self.owed = <times_t *>(self.movements + MONEQ_MAX_REGIONS)

    cdef inline void read_clocks(self, int64_t now_ns) noexcept nogil:
        cdef finding_t found
        cdef times_t now
        cdef uint32_t place
        self.scanner.begin()
        while self.scanner.find():
            for place in range(self.scanner.count):
                found = self.scanner.found[place]
                now.inside_ns = moneq_watch_read(&found.clock.inside, now_ns)
                now.self_ns = moneq_watch_read(&found.clock.self, now_ns)
                if now.inside_ns != found.seen.inside_ns or now.self_ns != found.seen.self_ns:
                    self.note(found.clock, found.seen, now, now_ns)

    cdef inline void note(
        self, moneq_clock *clock, times_t *seen, times_t now, int64_t now_ns
    ) noexcept nogil:
        # A tag that races with the sample can move a clock back. That refunds what
        # the sample before overcharged, so errors cancel instead of piling up.
        cdef uint32_t region = clock.region % MONEQ_MAX_REGIONS
        cdef movement_t *movement = &self.movements[region]
        if not movement.is_listed:
            movement.is_listed = True
            movement.times, movement.ranks, movement.running = times_t(0, 0), 0, 0
            self.moved[self.moved_count] = region
            self.moved_count += 1
            if not movement.is_known:
                movement.is_known = True
                self.known[self.known_count] = region
                self.known_count += 1
        movement.times.inside_ns += now.inside_ns - seen.inside_ns
        movement.times.self_ns += now.self_ns - seen.self_ns
        movement.ranks += 1
        self.was_held_up |= clock.turned_ns - now_ns > self.refresh_ns / 4
        cdef double before_turn = share_before(now_ns - clock.turned_ns, self.refresh_ns)
        movement.running += 1 - before_turn if clock.self & 1 else before_turn
        movement.is_short |= (
            clock.calls >= FEWEST_REPEATS and now.inside_ns < clock.calls * self.long_call_ns
        )
        seen[0] = now

    cdef inline void charge(self, int64_t now_ns) noexcept nogil:
        cdef account_t **accounts = self.accounts
        cdef movement_t *movement
        cdef size_t i, column, cell
        self.moved_count, self.was_held_up = 0, False
        self.read_clocks(now_ns)
        for i in range(self.moved_count):
            movement = &self.movements[self.moved[i]]
            movement.is_listed = False
            for column in range(self.columns):
                cell = self.moved[i] * self.columns + column
                if accounts[column].outcome == ADVANCED:
                    add_charge(&self.charges[cell], &movement.times, accounts[column].rate)
                elif is_pending(accounts[column]):
                    self.owed[cell].inside_ns += movement.times.inside_ns
                    self.owed[cell].self_ns += movement.times.self_ns
                    self.is_owing[column] = True
        for column in range(self.columns):
            if self.is_owing[column] and not is_pending(accounts[column]):
                self.settle(column, accounts[column])

    cdef void settle(self, size_t column, account_t *account) noexcept nogil:
        """Spreads the energy of a bridged gap over the regions that ran during it."""
        cdef size_t i, cell
        for i in range(self.known_count):
            cell = self.known[i] * self.columns + column
            if account.outcome == ADVANCED:
                add_charge(&self.charges[cell], &self.owed[cell], account.rate)
            self.owed[cell] = times_t(0, 0)
        self.is_owing[column] = False
