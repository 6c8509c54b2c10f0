# From raw reads to sums: counters are unwrapped, and gauges are integrated over time.

from libc.stdint cimport int64_t, uint64_t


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


ctypedef struct account_t:
    # What the sensor is.
    bint is_counter
    bint is_energy  # Joules or watts, and so charged to regions.
    bint is_events  # A counter of anything else that is charged to regions.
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


cdef inline bint is_meter(account_t *account) noexcept nogil:
    return account.is_counter and account.is_energy


cdef inline bint is_plausible(account_t *account, double step, int64_t span_ns) noexcept nogil:
    return step * account.scale <= PLAUSIBLE_WATTS * max(span_ns / <double>NS_PER_S, 1.0)


cdef inline outcome_t unwrap(
    account_t *account, uint64_t raw, int64_t now_ns, uint64_t *step
) noexcept nogil:
    """Finds how far the counter moved."""
    cdef uint64_t before = account.raw, leap = account.leap
    cdef uint64_t top = account.top if account.top else account.possible_top
    account.leap = 0
    if raw < before:
        step[0] = top - before + raw + 1
        if before <= top and is_plausible(account, step[0], account.span_ns):
            return ADVANCED
        account.before_reset = before
        account.reset_ns, account.reset_span_ns = now_ns, account.span_ns
        return RESTARTED
    # If it leapt back to where it was, the reset was a false reading.
    cdef bint was_false_reset = 0 < account.before_reset <= raw and not is_plausible(
        account, raw - before, now_ns - account.reset_ns
    )
    step[0] = raw - (account.before_reset if was_false_reset else before)
    if account.is_energy and not is_plausible(account, step[0] / LEAP_FACTOR, account.span_ns):
        if leap and raw > leap and is_plausible(account, raw - leap, account.span_ns):
            account.before_reset = 0
            return RESTARTED  # It counts on from there, so that is its new baseline.
        account.leap = raw
        return FAILED
    if was_false_reset:
        account.resets -= 1
        account.covered_ns += account.reset_span_ns
    if raw != before:
        account.before_reset = 0
    return ADVANCED


cdef inline void stand_still(account_t *account, int64_t now_ns) noexcept nogil:
    if now_ns - account.moved_ns > account.still_ns:
        account.still_from_ns, account.still_ns = account.moved_ns, now_ns - account.moved_ns
        account.resumed = 0


cdef inline bint is_valid(account_t *account, int64_t raw) noexcept nogil:
    if not account.is_counter:
        return account.lowest <= raw * account.scale <= account.highest
    return <uint64_t>raw <= account.top if account.top else raw >= 0


cdef inline outcome_t count(
    account_t *account, reading_t *reading, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    cdef uint64_t step = 0
    cdef outcome_t outcome = RESTARTED
    if reading.context.epoch and account.context.epoch not in (0, reading.context.epoch):
        account.before_reset = account.leap = 0
    else:
        outcome = unwrap(account, reading.raw, now_ns, &step)
    if outcome == RESTARTED:
        account.resets += 1
        account.gaps += 1
    if outcome != ADVANCED:
        return outcome

    cdef double amount = step * account.scale
    account.counts += step
    account.integral = account.counts * account.scale
    account.rate = amount * NS_PER_S / account.span_ns
    # Our ticks may straddle two of the device's updates, which its own clock knows.
    cdef int64_t span_ns = reading.context.stamp_ns - account.context.stamp_ns
    if span_ns <= 0 or not account.context.stamp_ns:
        span_ns = account.span_ns
    account.since_tick += amount
    account.since_tick_ns += span_ns
    # One step of the counter, divided by a sliver of time, would look like a spike.
    account.level = account.since_tick * NS_PER_S / max(account.since_tick_ns, interval_ns // 2)
    if not step:
        stand_still(account, now_ns)
        return ADVANCED
    if account.still_from_ns == account.moved_ns:
        account.resumed = amount
    account.moved_ns = now_ns
    return ADVANCED


cdef inline void advance(
    account_t *account, reading_t *reading, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    account.span_ns = max(now_ns - account.read_ns, 1)
    account.outcome = ADVANCED if account.has_reading else RESTARTED
    if account.is_mean and not account.read_ns:  # This one is of the time before the run.
        account.read_ns = now_ns
        return
    if not reading.is_good:
        account.outcome = FAILED
    elif account.is_mean:
        account.outcome = ADVANCED
        account.level = account.rate = reading.raw * account.scale
        account.integral += account.rate * account.span_ns / NS_PER_S
    elif not account.is_counter:
        account.level = reading.raw * account.scale
        if account.has_reading:
            account.rate = (account.level + account.raw * account.scale) / 2
            account.integral += account.rate * account.span_ns / NS_PER_S
    elif account.has_reading:
        account.outcome = count(account, reading, now_ns, interval_ns)

    if account.outcome == FAILED:
        account.gaps += 1
        return
    if account.outcome == ADVANCED:
        account.covered_ns += account.span_ns
    else:
        account.moved_ns = now_ns
    if has_level(account) and not account.level <= account.peak:
        account.peak = account.level
    account.has_reading, account.raw, account.read_ns = True, reading.raw, now_ns
    account.context.stamp_ns = reading.context.stamp_ns
    if reading.context.epoch:
        account.context.epoch = reading.context.epoch


cdef inline void advance_at_tick(
    account_t *account, reading_t *reading, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    advance(account, reading, now_ns, interval_ns)
    account.since_tick, account.since_tick_ns = 0, 0


cdef void advance_at_edge(
    account_t *account, reading_t *reading, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    """Anything unusual is left to the next tick, whose row of the timeline can show it."""
    cdef account_t trial = account[0]
    advance(&trial, reading, now_ns, interval_ns)
    if trial.outcome == ADVANCED:
        trial.level, trial.peak = account.level, account.peak
        account[0] = trial


cdef inline bint is_pending(account_t *account) noexcept nogil:
    return account.outcome == FAILED or account.outcome == DEFERRED


cdef inline bint has_level(account_t *account) noexcept nogil:
    cdef bint is_instant = not (account.is_counter or account.is_mean)
    return account.outcome == ADVANCED or (account.outcome == RESTARTED and is_instant)
