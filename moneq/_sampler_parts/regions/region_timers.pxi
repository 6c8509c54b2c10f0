# The agent's side of the region timers, whose layout is in native/regions/timers.h.


cdef extern from "regions/timers.h" nogil:
    uint64_t MONEQ_TIMERS_MAGIC
    enum:
        MONEQ_MAX_REGIONS
        MONEQ_MAX_NAME
        MONEQ_MAX_STREAMS
    ctypedef struct moneq_region_timer:
        int64_t inside, self, switched_ns
        uint64_t calls
        uint32_t region
        uint16_t left_open, parent
    ctypedef struct moneq_call:
        int64_t start_ns, end_ns
        uint32_t region, thread
    ctypedef struct moneq_rank:
        uint32_t has_finalized, has_left, timer_count
        int32_t number
        uint64_t call_count
        uint64_t stops
        uint32_t *marks
        moneq_region_timer *timers
        moneq_call *calls
    ctypedef struct moneq_live_share:
        double energy_j
        int32_t pid, thread_id
        uint64_t pid_namespace
        int64_t listens_until_ns
    ctypedef struct moneq_edge_requests:
        int64_t asked_ns, interval_ns, refresh_ns
        uint32_t slots
    ctypedef struct moneq_node:
        uint64_t magic
        uint64_t call_limit
        uint32_t rank_count, rank_limit, faults, has_total, is_estimated
        moneq_edge_requests edges
        moneq_live_share *live
        uint32_t *name_lengths
        char **names
    int64_t moneq_stopwatch_read(const int64_t *stopwatch, int64_t now_ns)
    size_t moneq_rank_offset(uint64_t call_limit, uint32_t index)
    int moneq_claim_spare_slot(moneq_node *node, int fd, int32_t pid, int32_t number)
    void moneq_live_write(moneq_live_share *live, double energy_j, double power_w, bint lacks_rate)


cdef extern from "regions/faults.h":
    const char *moneq_fault_text(int status)


TimerTotals = namedtuple("TimerTotals", "region calls inside_ns self_ns left_open")


# A row of the file's table `calls`, as in moneq/store/schema.py.
cdef packed struct call_row_t:
    int32_t rank
    int32_t region
    int32_t thread
    double start_s
    double end_s


cdef inline uint32_t timers_in_use(moneq_rank *rank) noexcept nogil:
    # A stray write in the application must not lead the agent out of bounds.
    return min(load_u32(rank.timer_count), <uint32_t>MONEQ_MAX_REGIONS)


@cython.final
cdef class RegionTimers:
    """Maps the timer file at `path`, to which ranks attach. It is made unless it `exists`."""

    cdef Memory memory
    cdef moneq_node *node
    cdef uint64_t call_limit
    cdef uint32_t rank_limit

    def __init__(
        self, path, uint32_t rank_count, uint64_t call_limit, bint exists=False, uint32_t spares=0
    ):
        self.rank_limit, self.call_limit = rank_count + spares, call_limit
        cdef size_t size = moneq_rank_offset(call_limit, self.rank_limit)
        self.memory = Memory(size, path, exists, size - moneq_rank_offset(call_limit, rank_count))
        self.node = <moneq_node *>self.memory.start
        if not exists:
            self.node.rank_count, self.node.rank_limit = rank_count, self.rank_limit
            self.node.call_limit, self.node.magic = call_limit, MONEQ_TIMERS_MAGIC
        elif self.node.magic != MONEQ_TIMERS_MAGIC:
            raise_errno(EPROTO, path)

    cdef inline uint32_t ranks_in_use(self) noexcept nogil:
        return min(load_u32(self.node.rank_count), self.rank_limit)

    @property
    def rank_count(self):
        """This many rank slots are in use. It grows as spare slots are claimed."""
        return self.ranks_in_use()

    cdef inline moneq_rank *rank(self, uint32_t index) noexcept nogil:
        return <moneq_rank *>(<char *>self.node + moneq_rank_offset(self.call_limit, index))

    cdef moneq_rank *checked_rank(self, uint32_t index) except NULL:
        if index >= self.ranks_in_use():
            raise IndexError(index)
        return self.rank(index)

    cdef moneq_live_share *live(self, uint32_t slot) except NULL:
        if slot >= MONEQ_MAX_STREAMS:
            raise ValueError(f"a node can have {MONEQ_MAX_STREAMS} groups of sensors")
        return &self.node.live[slot]

    def announce_total(self, bint has_total, bint is_estimated):
        """Tells the ranks whether they have a live total to read."""
        self.node.has_total, self.node.is_estimated = has_total, is_estimated

    def claim(self, path, int32_t pid, int32_t number):
        """Claims a spare slot for the rank `number`, and returns its index."""
        cdef int index = -1
        with open(path, "r+b") as file:
            index = moneq_claim_spare_slot(self.node, file.fileno(), pid, number)
        if index < 0:
            raise_errno(ENOSPC, path)
        return index

    def number(self, uint32_t index):
        """Returns the rank for which a spare slot was claimed."""
        return self.checked_rank(index).number

    def has_left(self, uint32_t index):
        return load_u32(self.checked_rank(index).has_left) != 0

    def has_finalized(self, uint32_t index):
        return load_u32(self.checked_rank(index).has_finalized) != 0

    def name(self, uint32_t region):
        """Returns a region's name, in UTF-8."""
        if region >= MONEQ_MAX_REGIONS:
            raise IndexError(region)
        cdef uint32_t length = min(self.node.name_lengths[region], <uint32_t>MONEQ_MAX_NAME)
        return <bytes>self.node.names[region][:length]

    def times(self, uint32_t index, int64_t end_ns):
        """Returns the times at `end_ns` of each region that a rank has called."""
        cdef moneq_rank *rank = self.checked_rank(index)
        cdef moneq_region_timer *timer
        times = []
        for i in range(timers_in_use(rank)):
            timer = &rank.timers[i]
            if timer.calls:
                times.append(TimerTotals(
                    timer.region % MONEQ_MAX_REGIONS,
                    timer.calls,
                    max(moneq_stopwatch_read(&timer.inside, end_ns), 0),
                    max(moneq_stopwatch_read(&timer.self, end_ns), 0),
                    bool(timer.left_open or timer.inside & 1),
                ))
        return times

    def parents(self, uint32_t index):
        """Maps each region to the one that its first call on this rank lay in."""
        cdef moneq_rank *rank = self.checked_rank(index)
        return {
            rank.timers[i].region % MONEQ_MAX_REGIONS: rank.timers[i].parent - 1
            for i in range(timers_in_use(rank)) if rank.timers[i].parent
        }

    @property
    def asked_ns(self):
        """A tag last requested a sample at this time."""
        return self.node.edges.asked_ns

    def call_count(self, uint32_t index):
        return min(load_u64(self.checked_rank(index).call_count), self.call_limit)

    def calls(self, uint32_t index, size_t most, int32_t number, slots, int64_t origin_ns):
        """Returns a rank's first calls as rows of the file, with regions as places in `slots`."""
        cdef int32_t places[MONEQ_MAX_REGIONS]
        cdef size_t count = min(<size_t>self.call_count(index), most), kept = 0, i
        cdef moneq_call call
        for i in range(<size_t>MONEQ_MAX_REGIONS):
            places[i] = -1
        for place, slot in enumerate(slots):
            places[<uint32_t>slot % MONEQ_MAX_REGIONS] = place
        block = PyBytes_FromStringAndSize(NULL, count * sizeof(call_row_t))
        cdef call_row_t *rows = <call_row_t *><char *>block
        for i in range(count):
            call = self.rank(index).calls[i]
            if places[call.region % MONEQ_MAX_REGIONS] >= 0:
                rows[kept] = call_row_t(
                    number, places[call.region % MONEQ_MAX_REGIONS], call.thread,
                    (call.start_ns - origin_ns) * 1e-9, (call.end_ns - origin_ns) * 1e-9,
                )
                kept += 1
        return block[:kept * sizeof(call_row_t)]

    def faults(self):
        """Returns a warning for each way in which tags have failed on this node."""
        return [
            moneq_fault_text(-status).decode()
            for status in range(31)
            if self.node.faults >> status & 1 and moneq_fault_text(-status) != NULL
        ]
