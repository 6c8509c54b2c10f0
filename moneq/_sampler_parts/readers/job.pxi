# Readers of what the job's processes use: the ranks, and all that they start.


cdef enum:
    MAX_PROCESSES = 4096
    MAX_LATE_PIDS = 1024
    # These bound the cost of a sample on a node where something forks wildly.
    NEW_PROCESSES_PER_SAMPLE = 128
    MAX_UNSEEN_PIDS = 4096
    SAMPLES_PER_AUDIT = 100
    LOADAVG_NEWEST_PID_FIELD = 4
    # Sets of fields. Those of /proc/PID/stat are counted from the state.
    STAT_PARENT = 1 << 1
    STAT_CHILD_TIMES = (1 << 13) | (1 << 14)
    STATM_RESIDENT = 1 << 1

cdef int64_t NS_PER_TICK = NS_PER_S // sysconf(_SC_CLK_TCK)


ctypedef struct process_t:
    pid_t pid
    pid_t parent
    clockid_t clock
    int statm_fd
    bint ended
    uint32_t rank  # Only for the job's load.
    int64_t own_ns
    int64_t children_ns  # The kernel's sum over the children that it has waited for.
    int64_t children_counted_ns  # How much of that is in the total already.


cdef int open_proc(pid_t pid, const char *name) noexcept nogil:
    cdef char path[64]
    snprintf(path, sizeof(path), "/proc/%d/%s", pid, name)
    return open_fd(path, O_RDONLY | O_CLOEXEC)


cdef const char *read_from_state(pid_t pid, char *line) noexcept nogil:
    """Returns /proc/PID/stat from the state on, or NULL if the process is gone."""
    cdef int fd = open_proc(pid, "stat")
    if fd < 0:
        return NULL
    cdef int error = read_line(fd, line)
    close(fd)
    # The name in parentheses may hold anything. State X is a process being waited for.
    cdef const char *name_end = NULL if error else strrchr(line, c')')
    if name_end == NULL or name_end[1] == 0 or name_end[2] == c'X':
        return NULL
    return name_end + 2


cdef int read_stat(pid_t pid, uint64_t fields, int64_t *total) noexcept nogil:
    cdef char line[LINE_BYTES]
    cdef const char *state = read_from_state(pid, line)
    return sum_fields(state, fields, total) if state else ESRCH


cdef inline int64_t cpu_time_ns(clockid_t clock) noexcept nogil:
    """Returns a process's CPU time, or -1 if it is gone."""
    cdef timespec used
    if clock_gettime(clock, &used):
        return -1
    return <int64_t>used.tv_sec * NS_PER_S + used.tv_nsec


@cython.no_gc_clear  # __dealloc__ reads `memory`, which the cycle collector would free first.
cdef class JobReader(Reader):
    """Follows `pids` and their new descendants, each listed after its parent."""

    cdef Memory memory
    cdef process_t *processes
    cdef int count
    cdef TextReader loadavg
    cdef int64_t newest_pid
    cdef pid_t late_pids[MAX_LATE_PIDS]
    cdef uint32_t late_count, adopted_count

    def __init__(self, pids):
        self.memory = Memory(MAX_PROCESSES * sizeof(process_t))
        self.processes = <process_t *>self.memory.start
        self.loadavg = TextReader("/proc/loadavg", [LOADAVG_NEWEST_PID_FIELD])
        self.loadavg.parse(&self.newest_pid)
        for pid in pids:
            self.adopt(pid, only_children=False)
        if pids and self.count == 0:
            raise_errno(ESRCH)

    def follow(self, int pid):
        if self.late_count < MAX_LATE_PIDS:
            self.late_pids[self.late_count] = pid
            store_u32(self.late_count, self.late_count + 1)

    cdef void adopt_late_pids(self) noexcept nogil:
        while self.adopted_count < load_u32(self.late_count):
            self.adopt_from_now(self.late_pids[self.adopted_count])
            self.adopted_count += 1

    cdef void adopt_from_now(self, pid_t pid) noexcept nogil:
        """Adopts a process that is older than its part in the run."""
        cdef process_t *process = &self.processes[self.count]
        cdef int64_t ticks = 0
        cdef int count = self.count
        self.adopt(pid, False)
        if self.count > count:
            process.own_ns = max(cpu_time_ns(process.clock), 0)
            read_stat(pid, STAT_CHILD_TIMES, &ticks)
            process.children_counted_ns = ticks * NS_PER_TICK

    cdef process_t *find(self, pid_t pid) noexcept nogil:
        cdef int i
        for i in range(self.count):
            if self.processes[i].pid == pid:
                return &self.processes[i]
        return NULL

    cdef bint adopt(self, pid_t pid, bint only_children) noexcept nogil:
        """Returns whether the id is a process's, whether or not it is the job's."""
        cdef process_t process
        cdef int64_t parent = 0
        memset(&process, 0, sizeof(process))
        # The id of a thread has no process clock.
        if self.count == MAX_PROCESSES or clock_getcpuclockid(pid, &process.clock):
            return False
        if self.find(pid) or read_stat(pid, STAT_PARENT, &parent):
            return True
        cdef process_t *known_parent = self.find(parent)
        if known_parent:
            process.rank = known_parent.rank
        elif only_children:
            return True
        process.pid, process.parent, process.statm_fd = pid, parent, -1
        self.processes[self.count] = process
        self.count += 1
        return True

    cdef bint adopt_new_processes(self) noexcept nogil:
        """Looks at the ids given out since the last sample, and returns whether there were any."""
        cdef int64_t newest = 0, processes = 0
        self.adopt_late_pids()
        if self.loadavg.parse(&newest) or newest == self.newest_pid:
            return False
        if newest < self.newest_pid:
            self.newest_pid = 0
        # The rest wait for the next sample, so that all of a large pool's workers are found.
        self.newest_pid = max(self.newest_pid, newest - MAX_UNSEEN_PIDS)
        while self.newest_pid < newest and processes < NEW_PROCESSES_PER_SAMPLE:
            self.newest_pid += 1
            processes += self.adopt(self.newest_pid, True)
        return True

    cdef void drop(self, int index) noexcept nogil:
        self.count -= 1
        memmove(
            &self.processes[index], &self.processes[index + 1],
            (self.count - index) * sizeof(process_t),
        )


@cython.final
@cython.no_gc_clear
cdef class JobCpuReader(JobReader):
    """Gives nanoseconds of CPU time, which never step back when a process ends."""

    cdef int64_t total_ns
    cdef int64_t *by_rank  # If it is set, the same for each rank.
    cdef unsigned samples, ended_count

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef bint has_new_pids = self.adopt_new_processes()
        self.read_clocks(has_new_pids or self.samples % SAMPLES_PER_AUDIT == 0)
        self.samples += 1
        raw[0] = self.total_ns
        return 0

    cdef inline void add(self, process_t *process, int64_t used_ns) noexcept nogil:
        self.total_ns += used_ns
        if self.by_rank:
            self.by_rank[process.rank] += used_ns

    cdef void read_clocks(self, bint audits) noexcept nogil:
        cdef process_t *process
        cdef int64_t own_ns
        cdef int i
        for i in range(self.count):
            process = &self.processes[i]
            own_ns = cpu_time_ns(process.clock)
            if own_ns < 0:
                audits = process.ended = True
                continue
            self.add(process, max(own_ns - process.own_ns, 0))
            process.own_ns = own_ns
        if audits:
            self.audit_children()

    cdef void audit_children(self) noexcept nogil:
        """Adds the time of children that ended between two samples, and no time twice."""
        cdef process_t *process
        cdef process_t *parent
        cdef int64_t ticks = 0
        cdef int i
        # Parents first: a child that is in its parent's sum is then seen to have ended.
        for i in range(self.count):
            process = &self.processes[i]
            if process.ended or read_stat(process.pid, STAT_CHILD_TIMES, &ticks):
                process.ended = True
            else:
                process.children_ns = ticks * NS_PER_TICK
        for i in range(self.count - 1, -1, -1):
            process = &self.processes[i]
            if process.children_ns > process.children_counted_ns:
                self.add(process, process.children_ns - process.children_counted_ns)
                process.children_counted_ns = process.children_ns
            if process.ended:
                parent = self.find(process.parent)
                if parent:
                    parent.children_counted_ns += process.own_ns + process.children_counted_ns
                self.drop(i)
                self.ended_count += 1


@cython.final
@cython.no_gc_clear
cdef class JobMemoryReader(JobReader):
    """Gives the job's resident bytes."""

    cdef int64_t page_bytes

    def __cinit__(self):
        self.page_bytes = sysconf(_SC_PAGESIZE)

    def __dealloc__(self):
        for i in range(self.count):
            if self.processes[i].statm_fd >= 0:
                close(self.processes[i].statm_fd)

    cdef int fetch(self, int64_t *raw) noexcept nogil:
        cdef char line[LINE_BYTES]
        cdef process_t *process
        cdef int64_t pages = 0
        cdef int i
        self.adopt_new_processes()
        raw[0] = 0
        for i in range(self.count - 1, -1, -1):
            process = &self.processes[i]
            if process.statm_fd < 0:
                process.statm_fd = open_proc(process.pid, "statm")
            if read_line(process.statm_fd, line) or sum_fields(line, STATM_RESIDENT, &pages):
                close(process.statm_fd)
                self.drop(i)
            else:
                raw[0] += pages * self.page_bytes
        return 0
