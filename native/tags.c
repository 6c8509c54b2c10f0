/* A rank's side of the region clocks. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "clocks.h"
#include "core.h"
#include "faults.h"
#include "moneq.h"

#define LOOKUP_SLOTS (2 * MONEQ_MAX_REGIONS)
#define SPINS_BEFORE_YIELD 200
#define SHOWN_NAME_BYTES 60

/* What only this rank needs to know of a region. Indexed like its clocks. */
typedef struct {
    uint64_t hash;
    uint32_t depth;
    uint32_t refused; /* starts past the nesting limit, whose ends are still to come */
} region_use;

typedef struct {
    int64_t start_ns;
    uint32_t clock;
    uint32_t thread;
} open_call;

static struct {
    char lock;
    moneq_rank *rank;     /* null while tags are off */
    moneq_rank *attached; /* the same, but kept from finish to detach */
    moneq_node *node;
    size_t mapped_bytes;
    uint64_t call_limit;
    uint32_t thread_count;
    uint32_t open_count;
    uint16_t lookup[LOOKUP_SLOTS]; /* by hash: a clock's index plus one */
    region_use uses[MONEQ_MAX_REGIONS];
    open_call open[MONEQ_MAX_OPEN]; /* oldest first, of all threads */
} core;

static _Thread_local uint32_t thread_number_plus_one;

/* It is held for tens of nanoseconds, where a mutex would cost as much again. */
static inline void lock(void)
{
    while (__atomic_test_and_set(&core.lock, __ATOMIC_ACQUIRE))
        for (int spins = 0; __atomic_load_n(&core.lock, __ATOMIC_RELAXED); spins++)
            if (spins > SPINS_BEFORE_YIELD)
                sched_yield();
}

static inline void unlock(void)
{
    __atomic_clear(&core.lock, __ATOMIC_RELEASE);
}

static inline uint32_t thread_number(void)
{
    if (!thread_number_plus_one)
        thread_number_plus_one = ++core.thread_count;
    return thread_number_plus_one - 1;
}

/* FNV-1a. The hash alone identifies a name, so that ranks can agree on a slot
 * with one atomic exchange. Two of 4096 names collide in 1 run of 10^12. */
static inline uint64_t hash_name(const char *name, size_t length)
{
    uint64_t hash = UINT64_C(14695981039346656037);
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ (unsigned char)name[i]) * UINT64_C(1099511628211);
    return hash ? hash : 1;
}

/* The name's place in the lookup table, which holds 0 if the name is new. */
static inline uint16_t *look_up(uint64_t hash)
{
    size_t slot = hash % LOOKUP_SLOTS;
    while (core.lookup[slot] && core.uses[core.lookup[slot] - 1].hash != hash)
        slot = (slot + 1) % LOOKUP_SLOTS;
    return &core.lookup[slot];
}

/* The name's slot on the node, or -1 if all are taken. */
static int claim_name(uint64_t hash, const char *name, size_t length)
{
    for (size_t tried = 0; tried < MONEQ_MAX_REGIONS; tried++) {
        size_t slot = (hash + tried) % MONEQ_MAX_REGIONS;
        uint64_t found = MONEQ_LOAD(core.node->name_hashes[slot]);
        if (!found && __atomic_compare_exchange_n(&core.node->name_hashes[slot], &found, hash, 0,
                                                  __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            found = hash;
        if (found == hash) {
            /* Every rank writes the same bytes, in case the first one died here. */
            memcpy(core.node->names[slot], name, length);
            MONEQ_STORE(core.node->name_lengths[slot], (uint32_t)length);
            return (int)slot;
        }
    }
    return -1;
}

static int add_clock(uint16_t *entry, uint64_t hash, const char *name, size_t length)
{
    int region = claim_name(hash, name, length);
    if (region < 0)
        return MONEQ_TOO_MANY_REGIONS;
    uint32_t index = core.rank->clock_count;
    core.uses[index] = (region_use){.hash = hash};
    core.rank->clocks[index].region = (uint32_t)region;
    MONEQ_STORE(core.rank->clock_count, index + 1);
    *entry = (uint16_t)(index + 1);
    return MONEQ_OK;
}

static inline moneq_watch *self_watch(uint32_t open_index)
{
    return &core.rank->clocks[core.open[open_index].clock].self;
}

static inline int open_region(const char *name, size_t length)
{
    uint64_t hash = hash_name(name, length);
    uint16_t *entry = look_up(hash);
    if (!*entry && add_clock(entry, hash, name, length) != MONEQ_OK)
        return MONEQ_TOO_MANY_REGIONS;
    uint32_t index = *entry - 1u;
    if (core.open_count == MONEQ_MAX_OPEN) {
        core.uses[index].refused++;
        return MONEQ_TOO_MANY_OPEN;
    }
    moneq_clock *clock = &core.rank->clocks[index];
    uint32_t thread = thread_number();
    int64_t now = moneq_now_ns();
    if (core.open_count)
        moneq_watch_stop(self_watch(core.open_count - 1), now);
    moneq_watch_start(&clock->self, now);
    if (core.uses[index].depth++ == 0)
        moneq_watch_start(&clock->inside, now);
    MONEQ_STORE(clock->calls, clock->calls + 1);
    core.open[core.open_count++] = (open_call){now, index, thread};
    return MONEQ_OK;
}

static inline void close_call(uint32_t position, int64_t now)
{
    open_call call = core.open[position];
    moneq_clock *clock = &core.rank->clocks[call.clock];
    if (position == --core.open_count) {
        moneq_watch_stop(&clock->self, now);
        if (position)
            moneq_watch_start(self_watch(position - 1), now);
    } else {
        memmove(&core.open[position], &core.open[position + 1],
                (core.open_count - position) * sizeof(open_call));
    }
    if (--core.uses[call.clock].depth == 0)
        moneq_watch_stop(&clock->inside, now);

    /* The count moves last, because a reader believes every call below it. */
    uint64_t logged = core.rank->call_count;
    if (logged < core.call_limit) {
        core.rank->calls[logged] = (moneq_call){call.start_ns, now, clock->region, call.thread};
        MONEQ_STORE(core.rank->call_count, logged + 1);
    }
}

/* This thread's latest open call of the region, or else any thread's. */
static inline uint32_t find_call(uint32_t clock)
{
    uint32_t thread = thread_number(), latest = MONEQ_MAX_OPEN;
    for (uint32_t position = core.open_count; position-- > 0;) {
        if (core.open[position].clock != clock)
            continue;
        if (core.open[position].thread == thread)
            return position;
        if (latest == MONEQ_MAX_OPEN)
            latest = position;
    }
    return latest;
}

static inline int close_region(const char *name, size_t length)
{
    uint32_t entry = *look_up(hash_name(name, length));
    if (!entry) /* A start that found no free name has already said so. */
        return MONEQ_LOAD(core.node->faults) & (1u << MONEQ_TOO_MANY_REGIONS)
                   ? MONEQ_TOO_MANY_REGIONS
                   : MONEQ_NOT_OPEN;
    region_use *use = &core.uses[entry - 1];
    if (use->refused) {
        use->refused--;
        return MONEQ_TOO_MANY_OPEN;
    }
    if (!use->depth)
        return MONEQ_NOT_OPEN;
    close_call(find_call(entry - 1), moneq_now_ns());
    return MONEQ_OK;
}

static void warn(int status, const char *name, size_t length)
{
    char shown[SHOWN_NAME_BYTES + 1], line[512];
    size_t kept = length < SHOWN_NAME_BYTES ? length : SHOWN_NAME_BYTES;
    while (kept && kept < length && (name[kept] & 0xC0) == 0x80)
        kept--; /* Do not cut a character in two. */
    for (size_t i = 0; i < kept; i++)
        shown[i] = (unsigned char)name[i] < ' ' ? '?' : name[i];
    shown[kept] = '\0';

    int saved_errno = errno;
    int size = snprintf(line, sizeof line, "moneq: \"%s%s\": %s\n", shown,
                        kept < length ? "..." : "", moneq_fault_text(status));
    ssize_t written = write(STDERR_FILENO, line, (size_t)size);
    (void)written;
    errno = saved_errno;
}

static inline int tag(int (*edge)(const char *, size_t), const char *name, size_t length)
{
    if (!__atomic_load_n(&core.rank, __ATOMIC_RELAXED))
        return MONEQ_OK;
    int status = MONEQ_OK, is_news = 0;
    lock();
    if (core.rank)
        status = name && length <= MONEQ_MAX_NAME ? edge(name, length) : MONEQ_BAD_NAME;
    if (status != MONEQ_OK) {
        uint32_t bit = 1u << status;
        is_news = !(__atomic_fetch_or(&core.node->faults, bit, __ATOMIC_RELAXED) & bit);
    }
    unlock();
    if (is_news)
        warn(status, name, name ? length : 0);
    return status;
}

int moneq_start(const char *name, size_t length)
{
    return tag(open_region, name, length);
}

int moneq_end(const char *name, size_t length)
{
    return tag(close_region, name, length);
}

int MonEQ_StartPowerTag(const char *name)
{
    return moneq_start(name, name ? strnlen(name, MONEQ_MAX_NAME + 1) : 0);
}

int MonEQ_EndPowerTag(const char *name)
{
    return moneq_end(name, name ? strnlen(name, MONEQ_MAX_NAME + 1) : 0);
}

int moneq_read(double *energy_j, double *power_w)
{
    *energy_j = *power_w = 0;
    lock();
    int is_open = core.rank != NULL;
    for (int stream = 0; is_open && stream < MONEQ_MAX_STREAMS; stream++) {
        double joules, watts;
        __atomic_load(&core.node->live[stream].energy_j, &joules, __ATOMIC_RELAXED);
        __atomic_load(&core.node->live[stream].power_w, &watts, __ATOMIC_RELAXED);
        *energy_j += joules;
        *power_w += watts;
    }
    unlock();
    return is_open;
}

/* A forked child is no rank, and the thread that held the lock is not there. */
static void forget_run(void)
{
    core.rank = core.attached = NULL;
    core.lock = 0;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_run);
}

static int map_clocks(const char *path, moneq_node **node, size_t *bytes)
{
    struct stat file;
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (fd < 0)
        return errno;
    *bytes = fstat(fd, &file) == 0 ? (size_t)file.st_size : 0;
    int error = *bytes < sizeof(moneq_node) ? EPROTO : 0;
    if (!error) {
        *node = mmap(NULL, *bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        error = *node == MAP_FAILED ? errno : 0;
    }
    close(fd);
    return error;
}

int moneq_attach(const char *path, uint32_t index)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    moneq_node *node = NULL;
    size_t bytes = 0;
    if (core.attached)
        return EALREADY;
    int error = map_clocks(path, &node, &bytes);
    if (error)
        return error;
    if (node->magic != MONEQ_CLOCKS_MAGIC || index >= node->rank_count ||
        bytes < moneq_rank_offset(node->call_limit, node->rank_count)) {
        munmap(node, bytes);
        return EPROTO;
    }
    madvise(node, bytes, MADV_DONTFORK);
    pthread_once(&once, watch_forks);

    lock();
    memset(core.lookup, 0, sizeof core.lookup);
    core.open_count = 0;
    core.node = node;
    core.mapped_bytes = bytes;
    core.call_limit = node->call_limit;
    core.attached = moneq_rank_at(node, index);
    MONEQ_STORE(core.rank, core.attached);
    unlock();
    return 0;
}

static void stop_tags(void)
{
    int64_t now = moneq_now_ns();
    while (core.open_count) {
        core.rank->clocks[core.open[core.open_count - 1].clock].left_open = 1;
        close_call(core.open_count - 1, now);
    }
    MONEQ_STORE(core.rank, NULL);
}

void moneq_finish(void)
{
    lock();
    if (core.rank) {
        stop_tags();
        MONEQ_STORE(core.attached->has_finalized, 1);
    }
    unlock();
}

void moneq_detach(void)
{
    lock();
    if (core.attached) {
        stop_tags();
        MONEQ_STORE(core.attached->has_left, 1);
        core.attached = NULL;
        munmap(core.node, core.mapped_bytes);
    }
    unlock();
}
