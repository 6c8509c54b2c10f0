# Turns a sensor's raw reads into sums: counters are unwrapped, and gauges are integrated over time.


# No sensor is believed to draw more. It tells a wrap from a reset.
cdef double PLAUSIBLE_WATTS = 10000
MAX_PLAUSIBLE_WATTS = PLAUSIBLE_WATTS
# A counter that leaps ahead by this many times more holds garbage.
cdef double LEAP_FACTOR = 100


cdef enum outcome_t:
    FAILED  # No reading. The next good one will answer for this time too.
    DEFERRED  # Likewise, but it had no part in this sample.
    RESTARTED  # A reading with nothing to compare it to. The time before it is lost.
    ADVANCED


ctypedef struct reading_t:
    bint is_good
    int64_t raw
    context_t context


# One sensor's accumulator. It lies in the spool, so recovery can read it.
ctypedef struct accumulator_t:
    # What the sensor is.
    bint is_counter
    bint is_energy  # Joules or watts, and so attributed to regions.
    bint is_events  # A counter of anything else that is attributed to regions.
    bint is_mean  # A gauge whose reading is its mean since the one before.
    bint counted
    double scale
    uint64_t top  # The highest raw value of a counter that wraps, or else 0.
    uint64_t possible_top  # The same for a counter that may as well count on past it.
    double lowest
    double highest
    # What it has read.
    outcome_t outcome
    bint has_reading
    int64_t raw
    context_t context
    int64_t read_ns
    int64_t span_ns  # From the reading before to this one.
    double rate  # Watts, or the mean of another gauge, over that span.
    double level  # The same for people to look at: a gauge's reading, a counter's rate.
    double since_tick  # How far a counter has moved in the samples that tags asked for,
    int64_t since_tick_ns  # and over what time.
    uint64_t before_reset  # The raw value before a reset, until the counter moves again.
    int64_t reset_ns
    int64_t reset_span_ns
    uint64_t leap  # A raw value that was too far ahead to believe.
    int64_t moved_ns
    # A counter's longest standstill, and the step that ended it.
    int64_t still_from_ns
    int64_t still_ns
    double resumed
    # Its sums.
    uint64_t counts
    double integral
    double peak
    int64_t covered_ns
    uint64_t gaps
    uint64_t resets


cdef inline bint is_energy_counter(accumulator_t *sensor) noexcept nogil:
    return sensor.is_counter and sensor.is_energy


cdef inline bint is_plausible(accumulator_t *sensor, double step, int64_t span_ns) noexcept nogil:
    return step * sensor.scale <= PLAUSIBLE_WATTS * max(span_ns / <double>NS_PER_S, 1.0)


cdef inline outcome_t unwrap(
    accumulator_t *sensor, uint64_t raw, int64_t now_ns, uint64_t *step
) noexcept nogil:
    """Sets `step` to how far the counter moved, telling a wrap from a reset or from garbage."""
    cdef uint64_t before = sensor.raw, leap = sensor.leap
    cdef uint64_t top = sensor.top if sensor.top else sensor.possible_top
    sensor.leap = 0
    if raw < before:
        step[0] = top - before + raw + 1
        if before <= top and is_plausible(sensor, step[0], sensor.span_ns):
            return ADVANCED
        sensor.before_reset = before
        sensor.reset_ns, sensor.reset_span_ns = now_ns, sensor.span_ns
        return RESTARTED
    # If it leapt back to where it was, the reset was a false reading.
    cdef bint was_false_reset = 0 < sensor.before_reset <= raw and not is_plausible(
        sensor, raw - before, now_ns - sensor.reset_ns
    )
    step[0] = raw - (sensor.before_reset if was_false_reset else before)
    if sensor.is_energy and not is_plausible(sensor, step[0] / LEAP_FACTOR, sensor.span_ns):
        if leap and raw > leap and is_plausible(sensor, raw - leap, sensor.span_ns):
            sensor.before_reset = 0
            return RESTARTED  # It counts on from there, so that is its new baseline.
        sensor.leap = raw
        return FAILED
    if was_false_reset:
        sensor.resets -= 1
        sensor.covered_ns += sensor.reset_span_ns
    if raw != before:
        sensor.before_reset = 0
    return ADVANCED


cdef inline void note_standstill(accumulator_t *sensor, int64_t now_ns) noexcept nogil:
    if now_ns - sensor.moved_ns > sensor.still_ns:
        sensor.still_from_ns, sensor.still_ns = sensor.moved_ns, now_ns - sensor.moved_ns
        sensor.resumed = 0


cdef inline bint is_valid(accumulator_t *sensor, int64_t raw) noexcept nogil:
    if not sensor.is_counter:
        return sensor.lowest <= raw * sensor.scale <= sensor.highest
    return <uint64_t>raw <= sensor.top if sensor.top else raw >= 0


cdef inline outcome_t advance_counter(
    accumulator_t *sensor, reading_t *reading, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    cdef uint64_t step = 0
    cdef outcome_t outcome = RESTARTED
    if reading.context.epoch and sensor.context.epoch not in (0, reading.context.epoch):
        sensor.before_reset = sensor.leap = 0
    else:
        outcome = unwrap(sensor, reading.raw, now_ns, &step)
    if outcome == RESTARTED:
        sensor.resets += 1
        sensor.gaps += 1
    if outcome != ADVANCED:
        return outcome

    cdef double amount = step * sensor.scale
    sensor.counts += step
    sensor.integral = sensor.counts * sensor.scale
    sensor.rate = amount * NS_PER_S / sensor.span_ns
    # Our ticks may straddle two of the device's updates, which its own clock knows.
    cdef int64_t span_ns = reading.context.stamp_ns - sensor.context.stamp_ns
    if span_ns <= 0 or not sensor.context.stamp_ns:
        span_ns = sensor.span_ns
    sensor.since_tick += amount
    sensor.since_tick_ns += span_ns
    # One step of the counter, divided by a sliver of time, would look like a spike.
    sensor.level = sensor.since_tick * NS_PER_S / max(sensor.since_tick_ns, interval_ns // 2)
    if not step:
        note_standstill(sensor, now_ns)
        return ADVANCED
    if sensor.still_from_ns == sensor.moved_ns:
        sensor.resumed = amount
    sensor.moved_ns = now_ns
    return ADVANCED


cdef inline void advance(
    accumulator_t *sensor, reading_t *reading, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    """Adds a reading to the sensor's sums, and sets its `outcome`."""
    sensor.span_ns = max(now_ns - sensor.read_ns, 1)
    sensor.outcome = ADVANCED if sensor.has_reading else RESTARTED
    if sensor.is_mean and not sensor.read_ns:  # This one is of the time before the run.
        sensor.read_ns = now_ns
        return
    if not reading.is_good:
        sensor.outcome = FAILED
    elif sensor.is_mean:
        sensor.outcome = ADVANCED
        sensor.level = sensor.rate = reading.raw * sensor.scale
        sensor.integral += sensor.rate * sensor.span_ns / NS_PER_S
    elif not sensor.is_counter:
        sensor.level = reading.raw * sensor.scale
        if sensor.has_reading:
            sensor.rate = (sensor.level + sensor.raw * sensor.scale) / 2
            sensor.integral += sensor.rate * sensor.span_ns / NS_PER_S
    elif sensor.has_reading:
        sensor.outcome = advance_counter(sensor, reading, now_ns, interval_ns)

    if sensor.outcome == FAILED:
        sensor.gaps += 1
        return
    if sensor.outcome == ADVANCED:
        sensor.covered_ns += sensor.span_ns
    else:
        sensor.moved_ns = now_ns
    if has_level(sensor) and not sensor.level <= sensor.peak:
        sensor.peak = sensor.level
    sensor.has_reading, sensor.raw, sensor.read_ns = True, reading.raw, now_ns
    sensor.context.stamp_ns = reading.context.stamp_ns
    if reading.context.epoch:
        sensor.context.epoch = reading.context.epoch


cdef inline void advance_at_tick(
    accumulator_t *sensor, reading_t *reading, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    advance(sensor, reading, now_ns, interval_ns)
    sensor.since_tick, sensor.since_tick_ns = 0, 0


cdef void advance_at_edge(
    accumulator_t *sensor, reading_t *reading, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    """Adds an ordinary reading. Any other is left to the next tick, whose row can show it."""
    cdef accumulator_t trial = sensor[0]
    advance(&trial, reading, now_ns, interval_ns)
    if trial.outcome == ADVANCED:
        trial.level, trial.peak = sensor.level, sensor.peak
        sensor[0] = trial


cdef inline bint is_pending(accumulator_t *sensor) noexcept nogil:
    return sensor.outcome == FAILED or sensor.outcome == DEFERRED


cdef inline bint has_level(accumulator_t *sensor) noexcept nogil:
    cdef bint is_instant = not (sensor.is_counter or sensor.is_mean)
    return sensor.outcome == ADVANCED or (sensor.outcome == RESTARTED and is_instant)
