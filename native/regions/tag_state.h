/* What a rank knows of its own tags. tags.c changes it, and attach.c sets it up. */
#pragma once

#include <sched.h>

#include "regions/tag_clock.h"
#include "regions/timers.h"

#define LOOKUP_SLOTS (2 * MONEQ_MAX_REGIONS)
#define SPINS_BEFORE_YIELD 200

/* What only this rank needs to know of a region. It is indexed like the region timers. */
typedef struct {
    uint64_t hash;
    uint32_t depth;
    uint32_t refused;              /* starts past the nesting limit, whose ends are still to come */
    int64_t started_ns, lasted_ns; /* of its latest call */
    int is_rare;                   /* That call began long enough after the one before. */
} region_use;

typedef struct {
    int64_t start_ns;
    uint32_t timer;
    uint32_t thread;
} open_call;

typedef struct {
    char lock;
    moneq_rank *rank;     /* null while tags are off */
    moneq_rank *attached; /* the same, but kept from finish to detach */
    moneq_node *node;
    size_t mapped_bytes;
    uint64_t call_limit;
    /* A call may have its edges read if it is neither more frequent nor briefer than these. */
    int64_t rare_ns, brief_ns;
    uint64_t pid_namespace;
    tag_clock clock;
    uint32_t thread_count;
    uint32_t open_count;
    uint16_t lookup[LOOKUP_SLOTS]; /* by hash: a timer's index plus one */
    region_use uses[MONEQ_MAX_REGIONS];
    open_call open[MONEQ_MAX_OPEN]; /* oldest first, of all threads */
} tag_state;

extern __attribute__((visibility("hidden"))) tag_state moneq_tags;

/* Takes a spin lock. It is held for tens of nanoseconds, where a mutex would cost as much again. */
static inline void lock_tags(void)
{
    while (__atomic_test_and_set(&moneq_tags.lock, __ATOMIC_ACQUIRE))
        for (int spins = 0; __atomic_load_n(&moneq_tags.lock, __ATOMIC_RELAXED); spins++)
            if (spins > SPINS_BEFORE_YIELD)
                sched_yield();
}

static inline void unlock_tags(void)
{
    __atomic_clear(&moneq_tags.lock, __ATOMIC_RELEASE);
}

/* Returns the name's entry in the lookup table, which holds 0 if the name is new. */
static inline uint16_t *look_up(uint64_t hash)
{
    size_t slot = hash % LOOKUP_SLOTS;
    while (moneq_tags.lookup[slot] && moneq_tags.uses[moneq_tags.lookup[slot] - 1].hash != hash)
        slot = (slot + 1) % LOOKUP_SLOTS;
    return &moneq_tags.lookup[slot];
}

/* Closes and flags all open calls. The caller holds the lock. */
void moneq_close_open_calls(void);
