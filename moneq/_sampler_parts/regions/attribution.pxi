# Attributes each sample's energy to regions, by how far the ranks' region timers moved.
#
# The sums are over ranks, each given the sensor's whole power. How many ranks
# share that power is known only when the run ends.


cdef enum:
    # With fewer samples than this in a call, most of its energy is interpolated.
    MIN_SAMPLES_PER_CALL = 2
    MIN_REPEATS = 4

SAMPLES_PER_CALL = MIN_SAMPLES_PER_CALL  # A test holds it to that of moneq.accounting.uncertainty.


ctypedef struct region_energy_t:
    double energy_j
    double self_j


# How far one region's timers moved in one sample, over all ranks.
ctypedef struct movement_t:
    times_t times
    uint32_t ranks
    double running  # How many had it as their latest region during the sensor's lag.
    bint is_short  # On one of them, it has had many calls that were too short to resolve.
    bint is_listed  # In `moved`, for this sample.
    bint is_known  # In `known`, for good.


cdef inline void add_energy(region_energy_t *cell, times_t *times, double watts) noexcept nogil:
    cell.energy_j += watts * times.inside_ns * (1.0 / NS_PER_S)
    cell.self_j += watts * times.self_ns * (1.0 / NS_PER_S)


cdef inline double share_before(double age_ns, double refresh_ns) noexcept nogil:
    """Returns how much of a reading's lag, of up to `refresh_ns`, precedes an event of this age."""
    cdef double rest = 1 - max(age_ns, 0) / refresh_ns
    return rest * rest if rest > 0 else 0


@cython.final
@cython.internal
cdef class SampleAttributor:
    cdef TimerScanner scanner
    cdef Memory memory
    cdef size_t columns
    cdef size_t energy_columns  # The first ones. The rest count events, and are treated alike.
    cdef accumulator_t **accumulators  # By column.
    cdef region_energy_t *energies  # By region and column, in the spool.
    cdef times_t *pending  # Likewise: the time that awaits a failing sensor's next reading.
    cdef int64_t *has_pending  # By column.
    cdef movement_t *movements  # By region.
    cdef uint32_t moved_count
    cdef uint32_t known_count
    cdef double long_call_ns, refresh_ns
    cdef bint was_delayed  # The timers were read well after the sensors.
    cdef uint32_t moved[MONEQ_MAX_REGIONS]
    cdef uint32_t known[MONEQ_MAX_REGIONS]

    def __init__(
        self, RegionTimers timers, size_t columns, int64_t interval_ns, int64_t refresh_ns
    ):
        self.scanner, self.columns = TimerScanner(timers), columns
        self.long_call_ns = MIN_SAMPLES_PER_CALL * max(interval_ns, refresh_ns)
        self.refresh_ns = refresh_ns
        per_region = sizeof(movement_t) + columns * sizeof(times_t)
        per_column = sizeof(accumulator_t *) + sizeof(int64_t)
        self.memory = Memory(MONEQ_MAX_REGIONS * per_region + columns * per_column)
        self.accumulators = <accumulator_t **>self.memory.start
        self.has_pending = <int64_t *>(self.accumulators + columns)
        self.movements = <movement_t *>(self.has_pending + columns)
        self.pending = <times_t *>(self.movements + MONEQ_MAX_REGIONS)

    cdef inline void read_timers(self, int64_t now_ns) noexcept nogil:
        cdef found_timer_t found
        cdef times_t now
        cdef uint32_t place
        self.scanner.begin()
        while self.scanner.find():
            for place in range(self.scanner.count):
                found = self.scanner.found[place]
                now.inside_ns = moneq_stopwatch_read(&found.timer.inside, now_ns)
                now.self_ns = moneq_stopwatch_read(&found.timer.self, now_ns)
                if now.inside_ns != found.seen.inside_ns or now.self_ns != found.seen.self_ns:
                    self.add_movement(found.timer, found.seen, now, now_ns)

    cdef inline void add_movement(
        self, moneq_region_timer *timer, times_t *seen, times_t now, int64_t now_ns
    ) noexcept nogil:
        # A tag that races with the sample can move a timer back. That takes back what
        # the sample before gave too much, so errors cancel instead of piling up.
        cdef uint32_t region = timer.region % MONEQ_MAX_REGIONS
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
        self.was_delayed |= timer.switched_ns - now_ns > self.refresh_ns / 4
        cdef double before_turn = share_before(now_ns - timer.switched_ns, self.refresh_ns)
        movement.running += 1 - before_turn if timer.self & 1 else before_turn
        movement.is_short |= (
            timer.calls >= MIN_REPEATS and now.inside_ns < timer.calls * self.long_call_ns
        )
        seen[0] = now

    cdef inline void attribute(self, int64_t now_ns) noexcept nogil:
        """Gives each region the sensors' latest rates, times how far its timers moved."""
        cdef accumulator_t **accumulators = self.accumulators
        cdef movement_t *movement
        cdef size_t i, column, cell
        self.moved_count, self.was_delayed = 0, False
        self.read_timers(now_ns)
        for i in range(self.moved_count):
            movement = &self.movements[self.moved[i]]
            movement.is_listed = False
            for column in range(self.columns):
                cell = self.moved[i] * self.columns + column
                if accumulators[column].outcome == ADVANCED:
                    add_energy(&self.energies[cell], &movement.times, accumulators[column].rate)
                elif is_pending(accumulators[column]):
                    self.pending[cell].inside_ns += movement.times.inside_ns
                    self.pending[cell].self_ns += movement.times.self_ns
                    self.has_pending[column] = True
        for column in range(self.columns):
            if self.has_pending[column] and not is_pending(accumulators[column]):
                self.attribute_pending(column, accumulators[column])

    cdef void attribute_pending(self, size_t column, accumulator_t *sensor) noexcept nogil:
        """Spreads the energy of a bridged gap over the regions that ran during it."""
        cdef size_t i, cell
        for i in range(self.known_count):
            cell = self.known[i] * self.columns + column
            if sensor.outcome == ADVANCED:
                add_energy(&self.energies[cell], &self.pending[cell], sensor.rate)
            self.pending[cell] = times_t(0, 0)
        self.has_pending[column] = False
