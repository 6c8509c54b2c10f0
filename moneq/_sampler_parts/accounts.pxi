# From raw reads to sums: counters are unwrapped, and gauges are integrated over time.

from libc.stdint cimport int64_t, uint64_t


# No sensor is believed to draw more. It tells a wrap from a reset.
cdef double PLAUSIBLE_WATTS = 10000
MAX_PLAUSIBLE_WATTS = PLAUSIBLE_WATTS


cdef enum outcome_t:
    FAILED  # No reading. The next good one will answer for this time too.
    RESTARTED  # A reading with nothing to compare it to. The time before it is lost.
    ADVANCED


ctypedef struct account_t:
    # What the sensor is.
    bint is_counter
    bint is_energy  # Joules or watts, and so charged to regions.
    bint counted
    double scale
    uint64_t top  # The highest raw value of a counter that wraps, or else 0.
    double lowest
    double highest
    # What it has read.
    outcome_t outcome
    bint has_reading
    int64_t raw
    int64_t read_ns
    int64_t span_ns  # From the reading before to this one.
    double rate  # Watts, or the mean of another gauge, over that span.
    double level  # The same for people to look at: a gauge's reading, a counter's rate.
    uint64_t before_reset  # The raw value before a reset, until the counter moves again.
    int64_t reset_ns
    int64_t reset_span_ns
    # Its sums.
    uint64_t counts
    double integral
    double peak
    int64_t covered_ns
    uint64_t gaps
    uint64_t resets


cdef inline bint is_plausible(account_t *account, uint64_t step, int64_t span_ns) noexcept nogil:
    return step * account.scale <= PLAUSIBLE_WATTS * max(span_ns / <double>NS_PER_S, 1.0)


cdef inline bint unwrap(
    account_t *account, uint64_t raw, int64_t now_ns, uint64_t *step
) noexcept nogil:
    """Finds how far the counter moved. Returns False if it was reset."""
    cdef uint64_t before = account.raw
    if raw < before:
        step[0] = account.top - before + raw + 1
        if account.top and is_plausible(account, step[0], account.span_ns):
            return True
        account.before_reset = before
        account.reset_ns, account.reset_span_ns = now_ns, account.span_ns
        return False
    step[0] = raw - before
    if account.before_reset and step[0]:
        if raw >= account.before_reset and not is_plausible(
            account, step[0], now_ns - account.reset_ns
        ):
            # It leapt back to where it was, so the reset was a false reading.
            step[0] = raw - account.before_reset
            account.resets -= 1
            account.covered_ns += account.reset_span_ns
        account.before_reset = 0
    return True


cdef inline bint is_valid(account_t *account, int64_t raw) noexcept nogil:
    if not account.is_counter:
        return account.lowest <= raw * account.scale <= account.highest
    return <uint64_t>raw <= account.top if account.top else raw >= 0


cdef inline void advance(
    account_t *account, bint was_read, int64_t raw, int64_t now_ns, int64_t interval_ns
) noexcept nogil:
    cdef uint64_t step = 0
    cdef double seconds
    if not was_read:
        account.outcome = FAILED
        account.gaps += 1
        return

    account.span_ns = max(now_ns - account.read_ns, 1)
    seconds = account.span_ns / <double>NS_PER_S
    account.outcome = ADVANCED if account.has_reading else RESTARTED
    if not account.is_counter:
        account.level = raw * account.scale
        if account.has_reading:
            account.rate = (account.level + account.raw * account.scale) / 2
            account.integral += account.rate * seconds
    elif account.has_reading:
        if unwrap(account, raw, now_ns, &step):
            account.counts += step
            account.integral = account.counts * account.scale
            account.rate = step * account.scale / seconds
            # One step of the counter, divided by a sliver of time, would look like a spike.
            account.level = step * account.scale / max(seconds, interval_ns / (2.0 * NS_PER_S))
        else:
            account.outcome = RESTARTED
            account.resets += 1
            account.gaps += 1

    if account.outcome == ADVANCED:
        account.covered_ns += account.span_ns
    if has_level(account) and not account.level <= account.peak:
        account.peak = account.level
    account.has_reading, account.raw, account.read_ns = True, raw, now_ns


cdef inline bint has_level(account_t *account) noexcept nogil:
    return account.outcome == ADVANCED or (account.outcome == RESTARTED and not account.is_counter)
