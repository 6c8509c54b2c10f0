# Reads one sensor for one sample. A sensor that keeps failing is left alone for ever longer.


cdef enum:
    # A sensor rests for this fraction of the time that it has failed.
    FAILED_TICKS_PER_REST = 8


ctypedef struct input_t:
    void *reader
    reading_t reading
    uint64_t failed_ticks
    uint64_t rest_ticks
    bint is_fresh  # Only for a sample that a tag has requested.


cdef inline bint poll(input_t *source, accumulator_t *sensor, uint64_t longest_rest) noexcept nogil:
    """Reads a sensor, and returns whether that is fresh, and not the scan of the sample before."""
    cdef reading_t *reading = &source.reading
    cdef reading_t before = reading[0]
    if source.rest_ticks:
        source.rest_ticks -= 1
        source.failed_ticks += 1
        return not before.context.scan
    reading.is_good = (
        (<Reader>source.reader).fetch(&reading.raw) == 0 and is_valid(sensor, reading.raw)
    )
    reading.context = (<Reader>source.reader).context
    if reading.is_good:
        source.failed_ticks = 0
    else:
        source.failed_ticks += 1
        source.rest_ticks = min(source.failed_ticks // FAILED_TICKS_PER_REST, longest_rest)
    return not (
        reading.context.scan
        and reading.context.scan == before.context.scan
        and reading.context.epoch == before.context.epoch
        and reading.is_good == before.is_good
        and (reading.raw == before.raw or not reading.is_good)
    )
