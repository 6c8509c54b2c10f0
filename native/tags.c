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
#include "edges.h"
#include "faults.h"
#include "tag_clock.h"

#define LOOKUP_SLOTS (2 * MONEQ_MAX_REGIONS)
#define SPINS_BEFORE_YIELD 200
#define EXIT_PATIENCE_NS (1000 * MONEQ_MS)
#define SHOWN_NAME_BYTES 60

/* What only this rank needs to know of a region. Indexed like its clocks. */
typedef struct {
    uint64_t hash;
    uint32_t depth;
    uint32_t refused; /* starts past the nesting limit, whose ends are still to come */
    int64_t started_ns, lasted_ns; /* of its latest call */
    int is_rare;                   /* That began long enough after the one before. */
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
    /* A call may have its edges read if it is neither more frequent nor briefer than these. */
    int64_t rare_ns, brief_ns;
    uint64_t pid_space;
    tag_clock clock;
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

/* The name's place in the lookup table, which holds 0 if the name is new. */
static inline uint16_t *look_up(uint64_t hash)
{
    size_t slot = hash % LOOKUP_SLOTS;
    while (core.lookup[slot] && core.uses[core.lookup[slot] - 1].hash != hash)
        slot = (slot + 1) % LOOKUP_SLOTS;
    return &core.lookup[slot];
}

static void write_name(size_t slot, const char *name, size_t length)
{
    char *place = memcpy(core.node->names[slot], name, length);
    MONEQ_STORE(core.node->name_lengths[slot], (uint32_t)length);
    /* Each name would otherwise keep a page of its own in the rank's resident memory. */
    int saved_errno = errno;
    size_t into_page = (uintptr_t)place % (size_t)sysconf(_SC_PAGESIZE);
    madvise(place - into_page, into_page + length, MADV_DONTNEED);
    errno = saved_errno;
}

/* The name's slot on the node, or -1 if all are taken. */
static int claim_name(uint64_t hash, const char *name, size_t length)
{
    for (size_t tried = 0; tried < MONEQ_MAX_REGIONS; tried++) {
        size_t slot = (hash + tried) % MONEQ_MAX_REGIONS;
        uint64_t found = MONEQ_LOAD(core.node->name_hashes[slot]);
        if (!found && MONEQ_SWAP(core.node->name_hashes[slot], &found, hash))
            found = hash;
        if (found == hash) {
            /* Whoever finds it unwritten writes it, in case the first one died here. */
            if (MONEQ_LOAD(core.node->name_lengths[slot]) != length)
                write_name(slot, name, length);
            return (int)slot;
        }
    }
    return -1;
}

static __attribute__((cold, noinline)) int add_clock(uint16_t *entry, uint64_t hash,
                                                     const char *name, size_t length)
{
    int region = claim_name(hash, name, length);
    if (region < 0)
        return MONEQ_TOO_MANY_REGIONS;
    uint32_t index = core.rank->clock_count;
    core.uses[index] = (region_use){.hash = hash, .lasted_ns = INT64_MAX};
    core.rank->clocks[index].region = (uint32_t)region;
    if (core.open_count) {
        uint32_t parent = core.rank->clocks[core.open[core.open_count - 1].clock].region;
        core.rank->clocks[index].parent = (uint16_t)(parent + 1);
    }
    MONEQ_STORE(core.rank->clock_count, index + 1);
    *entry = (uint16_t)(index + 1);
    return MONEQ_OK;
}

static inline void start_self(uint32_t open_index, int64_t now)
{
    moneq_clock *clock = &core.rank->clocks[core.open[open_index].clock];
    clock->turned_ns = now;
    moneq_watch_start(&clock->self, now);
}

static inline void stop_self(uint32_t open_index, int64_t now)
{
    moneq_clock *clock = &core.rank->clocks[core.open[open_index].clock];
    clock->turned_ns = now;
    moneq_watch_stop(&clock->self, now);
}

/* Short calls leave part of the budget to the long ones, whose edges could otherwise go unread. */
static __attribute__((cold, noinline)) void ask_for_sample(int64_t now, int64_t lasted_ns)
{
    moneq_ask(core.node, now, lasted_ns < core.rare_ns / 2, core.pid_space);
}

static inline int open_region(const char *name, size_t length, uint64_t hash)
{
    uint16_t *entry = look_up(hash);
    if (!*entry && add_clock(entry, hash, name, length) != MONEQ_OK)
        return MONEQ_TOO_MANY_REGIONS;
    uint32_t index = *entry - 1u;
    region_use *use = &core.uses[index];
    if (core.open_count == MONEQ_MAX_OPEN) {
        use->refused++;
        return MONEQ_TOO_MANY_OPEN;
    }
    moneq_clock *clock = &core.rank->clocks[index];
    uint32_t thread = thread_number();
    int64_t now = tag_clock_now(&core.clock);
    if (core.open_count)
        stop_self(core.open_count - 1, now);
    core.open[core.open_count] = (open_call){now, index, thread};
    start_self(core.open_count++, now);
    if (use->depth++ == 0)
        moneq_watch_start(&clock->inside, now);
    MONEQ_STORE(clock->calls, clock->calls + 1);
    use->is_rare = now - use->started_ns >= core.rare_ns;
    use->started_ns = now;
    if (use->is_rare && use->lasted_ns >= core.brief_ns)
        ask_for_sample(now, use->lasted_ns);
    return MONEQ_OK;
}

static inline __attribute__((always_inline)) void close_call(uint32_t position, int64_t now)
{
    open_call call = core.open[position];
    moneq_clock *clock = &core.rank->clocks[call.clock];
    if (position == --core.open_count) {
        stop_self(position, now);
        if (position)
            start_self(position - 1, now);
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

static inline int close_region(uint64_t hash)
{
    uint32_t entry = *look_up(hash);
    if (!entry) /* A start that found no free name has already said so. */
        return MONEQ_LOAD(core.node->faults) & (1u << -MONEQ_TOO_MANY_REGIONS)
                   ? MONEQ_TOO_MANY_REGIONS
                   : MONEQ_NOT_OPEN;
    region_use *use = &core.uses[entry - 1];
    if (use->refused) {
        use->refused--;
        return MONEQ_TOO_MANY_OPEN;
    }
    if (!use->depth)
        return MONEQ_NOT_OPEN;
    uint32_t position = find_call(entry - 1);
    int64_t now = tag_clock_now(&core.clock), lasted_ns = now - core.open[position].start_ns;
    close_call(position, now);
    use->lasted_ns = lasted_ns;
    if (lasted_ns >= core.brief_ns && (use->is_rare || lasted_ns >= core.rare_ns))
        ask_for_sample(now, lasted_ns);
    return MONEQ_OK;
}

static __attribute__((cold, noinline)) void warn(int status, const char *name, size_t length)
{
    char shown[SHOWN_NAME_BYTES + 1], line[512];
    size_t kept = length < SHOWN_NAME_BYTES ? length : SHOWN_NAME_BYTES;
    while (kept && kept < length && (name[kept] & 0xC0) == 0x80)
        kept--; /* Do not cut a character in two. */
    for (size_t i = 0; i < kept; i++)
        shown[i] = (unsigned char)name[i] < ' ' ? '?' : name[i];
    shown[kept] = '\0';

    snprintf(line, sizeof line, "\"%s%s\": %s", shown, kept < length ? "..." : "",
             moneq_fault_text(status));
    moneq_say_plainly(line);
}

int moneq_is_tagging(void)
{
    return MONEQ_LOAD(core.rank) || (moneq_join_wrapper() && MONEQ_LOAD(core.rank));
}

static inline __attribute__((always_inline)) int tag(int is_start, const char *name, size_t length)
{
    if (!__atomic_load_n(&core.rank, __ATOMIC_RELAXED) && !moneq_is_tagging())
        return MONEQ_OUT_OF_ORDER;
    uint64_t hash = MONEQ_HASH_SEED;
    if (!name)
        length = 0;
    else if (length == MONEQ_UP_TO_NULL)
        for (length = 0; name[length] && length <= MONEQ_MAX_NAME; length++)
            hash = moneq_hash_step(hash, name[length]);
    else if (length <= MONEQ_MAX_NAME)
        hash = moneq_hash(name, length);
    hash |= UINT64_C(1) << 63; /* 0 marks a free slot. */
    int is_good = name && length <= MONEQ_MAX_NAME, status = MONEQ_OK, is_news = 0;
    lock();
    if (core.rank && !is_good)
        status = MONEQ_BAD_NAME;
    else if (core.rank)
        status = is_start ? open_region(name, length, hash) : close_region(hash);
    if (status != MONEQ_OK) {
        uint32_t bit = 1u << -status;
        is_news = !(__atomic_fetch_or(&core.node->faults, bit, __ATOMIC_RELAXED) & bit);
    }
    unlock();
    if (is_news)
        warn(status, name, length);
    return status;
}

int moneq_start(const char *name, size_t length)
{
    return tag(1, name, length);
}

int moneq_end(const char *name, size_t length)
{
    return tag(0, name, length);
}

int moneq_read(MonEQ_Reading *reading, int *lacks_rate)
{
    *lacks_rate = 0;
    *reading = (MonEQ_Reading){0};
    if (!moneq_is_tagging())
        return 0;
    lock();
    int has_total = core.rank && core.node->has_total;
    for (int stream = 0; has_total && stream < MONEQ_MAX_STREAMS; stream++) {
        double joules, watts;
        *lacks_rate |= (int)MONEQ_LOAD(core.node->live[stream].lacks_rate);
        __atomic_load(&core.node->live[stream].energy_j, &joules, __ATOMIC_RELAXED);
        __atomic_load(&core.node->live[stream].power_w, &watts, __ATOMIC_RELAXED);
        reading->energy_j += joules;
        reading->power_w += watts;
    }
    reading->estimated = has_total && core.node->is_estimated;
    unlock();
    return has_total;
}

void moneq_list_names(record *names)
{
    lock();
    for (uint32_t index = 0; core.rank && index < core.rank->clock_count; index++) {
        uint32_t region = core.rank->clocks[index].region;
        record_format(names, "name", "%.*s", (int)core.node->name_lengths[region],
                      core.node->names[region]);
    }
    unlock();
}

/* A forked child is no rank, and the thread that held the lock is not there. */
static void forget_run(void)
{
    core.rank = core.attached = NULL;
    core.lock = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_run);
}

/* A spare may hold the clocks of an earlier program, which may have died with regions open. */
static void take_over_clocks(moneq_rank *rank)
{
    tag_clock_reset(&core.clock);
    int64_t now = tag_clock_now(&core.clock);
    memset(core.lookup, 0, sizeof core.lookup);
    core.open_count = 0;
    for (uint32_t index = 0; index < rank->clock_count; index++) {
        moneq_clock *clock = &rank->clocks[index];
        core.uses[index] =
            (region_use){.hash = core.node->name_hashes[clock->region], .lasted_ns = INT64_MAX};
        *look_up(core.uses[index].hash) = (uint16_t)(index + 1);
        if (clock->self & 1)
            moneq_watch_stop(&clock->self, now);
        if (clock->inside & 1) {
            moneq_watch_stop(&clock->inside, now);
            clock->left_open = 1;
        }
    }
}

/* A negative `index` claims a spare, for the rank `number`. */
static int attach_file(int fd, int64_t index, int32_t number)
{
    struct stat file;
    size_t bytes = fstat(fd, &file) == 0 ? (size_t)file.st_size : 0;
    if (bytes < sizeof(moneq_node))
        return EPROTO;
    moneq_node *node = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (node == MAP_FAILED)
        return errno;
    /* A read would otherwise bring its neighbours into the rank's resident memory. */
    madvise(node, bytes, MADV_RANDOM);
    madvise(node, bytes, MADV_DONTFORK);
    int error = 0;
    if (node->magic != MONEQ_CLOCKS_MAGIC || index >= MONEQ_LOAD(node->rank_count) ||
        bytes < moneq_rank_offset(node->call_limit, node->rank_limit))
        error = EPROTO;
    else if (index < 0 && (index = moneq_claim(node, fd, getpid(), number)) < 0)
        error = ENOSPC;
    if (error) {
        munmap(node, bytes);
        return error;
    }
    lock();
    core.node = node;
    core.mapped_bytes = bytes;
    core.call_limit = node->call_limit;
    /* At this pace, one region's two edges use up the budget. */
    core.rare_ns = node->edges.slots ? 2 * node->edges.interval_ns : INT64_MAX;
    core.brief_ns = node->edges.slots ? node->edges.refresh_ns : INT64_MAX;
    core.pid_space = moneq_pid_space();
    core.attached = moneq_rank_at(node, (uint32_t)index);
    take_over_clocks(core.attached);
    MONEQ_STORE(core.rank, core.attached);
    unlock();
    return 0;
}

static int attach_path(const char *path, int64_t index, int32_t number)
{
    if (core.attached)
        return EALREADY;
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (fd < 0)
        return errno;
    int error = attach_file(fd, index, number);
    close(fd);
    return error;
}

int moneq_attach(const char *path, uint32_t index)
{
    return attach_path(path, index, 0);
}

int moneq_attach_spare(const char *path, int32_t number)
{
    return attach_path(path, -1, number);
}

static void close_open_calls(void)
{
    int64_t now = tag_clock_now(&core.clock);
    while (core.rank && core.open_count) {
        core.rank->clocks[core.open[core.open_count - 1].clock].left_open = 1;
        close_call(core.open_count - 1, now);
    }
}

void moneq_close_regions(void)
{
    lock();
    close_open_calls();
    unlock();
}

void moneq_finish(void)
{
    lock();
    if (core.rank) {
        close_open_calls();
        MONEQ_STORE(core.rank, NULL);
        MONEQ_STORE(core.attached->has_finalized, 1);
    }
    unlock();
}

/* A signal handler may call exit in the middle of a tag, whose lock is then never let go. */
static int lock_or_give_up(void)
{
    int64_t until_ns = moneq_now_ns() + EXIT_PATIENCE_NS;
    while (__atomic_test_and_set(&core.lock, __ATOMIC_ACQUIRE)) {
        if (moneq_now_ns() > until_ns)
            return 0;
        sched_yield();
    }
    return 1;
}

void moneq_detach(void)
{
    moneq_rank *rank = core.attached;
    if (!rank)
        return;
    int is_locked = lock_or_give_up();
    if (is_locked)
        close_open_calls();
    MONEQ_STORE(core.rank, NULL);
    core.attached = NULL;
    MONEQ_STORE(rank->has_left, 1);
    if (is_locked) {
        if (rank->pid)
            MONEQ_STORE(rank->pid, -1);
        munmap(core.node, core.mapped_bytes);
        unlock();
    }
}
