# Finds the timers that may have moved since a stream's last sample, without reading the others.
#
# On a node with many ranks, all that a sample reads is in other cores' caches or in none. So it
# is asked for well before it is needed.


cdef enum:
    RANKS_AHEAD = 4
    MARK_LINES_AHEAD = 4
    BATCH = 1024
    # A rank's first timers lie beside the next rank's, and not a page or more from them.
    TIMERS_PER_BLOCK = 64
    # Marks wrap. Those of this many stops are still told from older ones.
    MARK_WINDOW = 1 << 30


ctypedef struct times_t:
    int64_t inside_ns
    int64_t self_ns


ctypedef struct found_timer_t:
    moneq_region_timer *timer
    times_t *seen  # What it showed at the sample before.


@cython.final
@cython.internal
cdef class TimerScanner:
    """Fills `found` with a batch of timers at each `find` after `begin`, until none is left."""

    cdef RegionTimers timers
    cdef Memory memory
    cdef uint64_t *seen_stops  # By rank.
    cdef found_timer_t *found
    cdef times_t *seen
    cdef uint32_t next_rank, ranks, count

    def __init__(self, RegionTimers timers):
        cdef size_t max_found = BATCH + MONEQ_MAX_REGIONS
        self.timers = timers
        self.memory = Memory(
            timers.rank_limit * (sizeof(uint64_t) + MONEQ_MAX_REGIONS * sizeof(times_t))
            + max_found * sizeof(found_timer_t)
        )
        self.seen_stops = <uint64_t *>self.memory.start
        self.found = <found_timer_t *>(self.seen_stops + timers.rank_limit)
        self.seen = <times_t *>(self.found + max_found)

    cdef inline void begin(self) noexcept nogil:
        self.next_rank, self.ranks = 0, self.timers.ranks_in_use()

    cdef inline uint32_t find(self) noexcept nogil:
        cdef moneq_rank *coming
        cdef size_t line
        self.count = 0
        while self.next_rank < self.ranks and self.count < BATCH:
            if self.next_rank + RANKS_AHEAD < self.ranks:
                coming = self.timers.rank(self.next_rank + RANKS_AHEAD)
                for line in range(<size_t>MARK_LINES_AHEAD):
                    prefetch(<char *>coming + line * CACHE_LINE_BYTES)
                prefetch(coming.timers)
            self.scan(self.next_rank)
            self.next_rank += 1
        return self.count

    cdef inline void scan(self, uint32_t index) noexcept nogil:
        cdef moneq_rank *rank = self.timers.rank(index)
        cdef uint32_t moved[MONEQ_MAX_REGIONS]
        cdef found_timer_t found
        # First, so that a timer that stops during this scan is found by the next one too.
        cdef uint64_t stops = load_u64(rank.stops), before = self.seen_stops[index]
        cdef bint has_lapped = stops - before >= MARK_WINDOW
        cdef uint32_t i, mark, count = 0
        self.seen_stops[index] = stops
        for i in range(timers_in_use(rank)):  # With no branch, as none could be predicted.
            mark, moved[count] = load_u32(rank.marks[i]), i
            count += mark & 1 | has_lapped | (<uint32_t>(mark - before - 1) < 2u * MARK_WINDOW)
        for i in range(count):
            found = found_timer_t(&rank.timers[moved[i]], self.seen_of(index, moved[i]))
            prefetch(found.timer)
            prefetch(&found.timer.region)
            prefetch(found.seen)
            self.found[self.count] = found
            self.count += 1

    cdef inline times_t *seen_of(self, size_t rank, size_t timer) noexcept nogil:
        cdef size_t block = timer // TIMERS_PER_BLOCK * self.timers.rank_limit + rank
        return &self.seen[block * TIMERS_PER_BLOCK + timer % TIMERS_PER_BLOCK]
