/* The layout of a node's region timers: one file in the spool, which the ranks
 * write and the sampler reads. No lock spans processes, so a rank that dies or
 * stops in the middle of a tag holds nobody up.
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define MONEQ_TIMERS_MAGIC UINT64_C(0x6d6f6e6571630004)
#define MONEQ_MAX_REGIONS 4096
#define MONEQ_MAX_NAME 512
#define MONEQ_MAX_OPEN 4096
#define MONEQ_MAX_STREAMS 128
#define MONEQ_CACHE_LINE 128

#define MONEQ_LOAD(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define MONEQ_STORE(field, value) __atomic_store_n(&(field), (value), __ATOMIC_RELEASE)
#define MONEQ_SWAP(field, expected, value)                                                         \
    __atomic_compare_exchange_n(&(field), expected, value, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)

/* A stopwatch in one word, so that one load always reads it whole. The low bit
 * says that it runs. The rest is its total in ns, less its start time if so. */
typedef int64_t moneq_stopwatch;

/* The time that one rank has spent in one region. */
typedef struct {
    moneq_stopwatch inside; /* runs while any call of the region is open */
    moneq_stopwatch self;   /* runs while it is the rank's latest open region */
    int64_t switched_ns;    /* when that last started or stopped */
    uint64_t calls;
    uint32_t region; /* its slot among the node's names */
    uint16_t left_open;
    uint16_t parent; /* the slot of the region that its first call lay in, plus one */
} moneq_region_timer;

typedef struct {
    int64_t start_ns;
    int64_t end_ns;
    uint32_t region;
    uint32_t thread;
} moneq_call;

/* One rank's slot in the file. */
typedef struct {
    uint32_t has_finalized;
    uint32_t has_left; /* it waits for no other rank any more */
    uint32_t timer_count;
    /* Only for a spare slot that has been claimed: */
    int32_t pid;    /* -1 once it is free again */
    int32_t number; /* the rank that it stands for */
    uint64_t call_count;
    /* So that a sample need not read the timers that have stood still. Each timer's mark is odd
     * while it runs. Otherwise it is the low half of what `stops` became when it stopped. */
    uint64_t stops; /* goes up by two */
    uint32_t marks[MONEQ_MAX_REGIONS];
    _Alignas(MONEQ_CACHE_LINE) moneq_region_timer timers[MONEQ_MAX_REGIONS];
    moneq_call calls[];
} moneq_rank;

/* One stream's share of the node's total, as of its latest sample. */
typedef struct {
    _Alignas(MONEQ_CACHE_LINE) double energy_j;
    double power_w;
    uint32_t lacks_rate; /* It has a counter that has been read only once. */
    /* Where tags ask it for samples, as in edges.h: */
    int32_t pid, thread_id;
    uint64_t pid_namespace;
    int64_t listens_until_ns;
} moneq_live_share;

typedef struct {
    _Alignas(MONEQ_CACHE_LINE) int64_t asked_ns;
    int64_t due_ns;                  /* when the budget will be full again */
    int64_t interval_ns, refresh_ns; /* the shortest of the streams that listen, or 0 */
    uint32_t slots;                  /* none listens from this one on */
} moneq_edge_requests;

/* The head of the file. The ranks' slots follow it. */
typedef struct {
    uint64_t magic;
    uint64_t call_limit;
    uint32_t rank_count;
    uint32_t rank_limit; /* Those past the count are spare slots, and holes in the file. */
    uint32_t faults;     /* bit N: some rank's tag failed with status -N */
    uint32_t has_total, is_estimated;
    moneq_edge_requests edges;
    moneq_live_share live[MONEQ_MAX_STREAMS];
    uint64_t name_hashes[MONEQ_MAX_REGIONS]; /* taken in order; 0 is free */
    uint32_t name_lengths[MONEQ_MAX_REGIONS];
    char names[MONEQ_MAX_REGIONS][MONEQ_MAX_NAME];
} moneq_node;

static inline int64_t moneq_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* FNV-1a. The hash alone identifies a name, so that ranks can agree on a slot
 * with one atomic exchange. Two of 4096 names collide in 1 run of 10^12. */
#define MONEQ_HASH_SEED UINT64_C(14695981039346656037)

static inline uint64_t moneq_hash_step(uint64_t hash, char byte)
{
    return (hash ^ (unsigned char)byte) * UINT64_C(1099511628211);
}

static inline uint64_t moneq_hash(const char *name, size_t length)
{
    uint64_t hash = MONEQ_HASH_SEED;
    for (size_t i = 0; i < length; i++)
        hash = moneq_hash_step(hash, name[i]);
    return hash;
}

static inline void moneq_stopwatch_start(moneq_stopwatch *stopwatch, int64_t now_ns)
{
    MONEQ_STORE(*stopwatch, *stopwatch - 2 * now_ns + 1);
}

static inline void moneq_stopwatch_stop(moneq_stopwatch *stopwatch, int64_t now_ns)
{
    MONEQ_STORE(*stopwatch, *stopwatch + 2 * now_ns - 1);
}

static inline int64_t moneq_stopwatch_read(const moneq_stopwatch *stopwatch, int64_t now_ns)
{
    moneq_stopwatch word = __atomic_load_n(stopwatch, __ATOMIC_RELAXED);
    return (word >> 1) + (word & 1 ? now_ns : 0);
}

static inline void moneq_start_inside(moneq_rank *rank, uint32_t index, int64_t now_ns)
{
    MONEQ_STORE(rank->marks[index], 1);
    moneq_stopwatch_start(&rank->timers[index].inside, now_ns);
}

static inline void moneq_stop_inside(moneq_rank *rank, uint32_t index, int64_t now_ns)
{
    uint64_t stops = rank->stops + 2;
    moneq_stopwatch_stop(&rank->timers[index].inside, now_ns);
    MONEQ_STORE(rank->marks[index], (uint32_t)stops);
    MONEQ_STORE(rank->stops, stops);
}

/* Returns where the slot of rank `index` starts. For `rank_limit`, that is the file's size. */
static inline size_t moneq_rank_offset(uint64_t call_limit, uint32_t index)
{
    size_t bytes = sizeof(moneq_rank) + call_limit * sizeof(moneq_call);
    size_t lines = (bytes + MONEQ_CACHE_LINE - 1) / MONEQ_CACHE_LINE;
    return sizeof(moneq_node) + index * lines * MONEQ_CACHE_LINE;
}

static inline moneq_rank *moneq_rank_at(moneq_node *node, uint32_t index)
{
    return (moneq_rank *)((char *)node + moneq_rank_offset(node->call_limit, index));
}

/* Claims a spare slot for a process that the agent did not know of. Returns its index, or -1.
 *
 * Programs that run one after another as the same rank get the same one. Otherwise each would
 * be attributed only a share of the node. */
static inline int moneq_claim_spare_slot(moneq_node *node, int fd, int32_t pid, int32_t number)
{
    uint32_t count = MONEQ_LOAD(node->rank_count);
    for (uint32_t index = 0; index < count; index++) {
        moneq_rank *rank = moneq_rank_at(node, index);
        int32_t owner = MONEQ_LOAD(rank->pid);
        if (owner && rank->number == number &&
            (owner < 0 || owner == pid || (kill(owner, 0) != 0 && errno == ESRCH)) &&
            MONEQ_SWAP(rank->pid, &owner, pid))
            return (int)index;
    }
    do {
        size_t start = moneq_rank_offset(node->call_limit, count);
        size_t end = moneq_rank_offset(node->call_limit, count + 1);
        if (count >= node->rank_limit || posix_fallocate(fd, (off_t)start, (off_t)(end - start)))
            return -1;
    } while (!MONEQ_SWAP(node->rank_count, &count, count + 1));
    moneq_rank_at(node, count)->number = number;
    MONEQ_STORE(moneq_rank_at(node, count)->pid, pid);
    return (int)count;
}

static inline void moneq_live_write(moneq_live_share *live, double energy_j, double power_w,
                                    int lacks_rate)
{
    __atomic_store(&live->energy_j, &energy_j, __ATOMIC_RELAXED);
    __atomic_store(&live->power_w, &power_w, __ATOMIC_RELAXED);
    MONEQ_STORE(live->lacks_rate, (uint32_t)lacks_rate);
}
