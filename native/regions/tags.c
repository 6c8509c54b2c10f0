/* Starting and ending a region: a rank's side of the region clocks. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api/core.h"
#include "regions/edges.h"
#include "regions/faults.h"
#include "regions/tag_state.h"

#define SHOWN_NAME_BYTES 60

tag_state moneq_tag_state;
static _Thread_local uint32_t thread_number_plus_one;

static inline uint32_t thread_number(void)
{
    if (!thread_number_plus_one)
        thread_number_plus_one = ++core.thread_count;
    return thread_number_plus_one - 1;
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

/* The name's slot on the node, or -1 if all are taken. It is the lowest that is free, so that the
 * sampler's sums for a few regions share a few pages. */
static int claim_name(uint64_t hash, const char *name, size_t length)
{
    for (size_t slot = 0; slot < MONEQ_MAX_REGIONS; slot++) {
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
    if (use->depth++ == 0)
        moneq_start_inside(core.rank, index, now);
    if (core.open_count)
        stop_self(core.open_count - 1, now);
    core.open[core.open_count] = (open_call){now, index, thread};
    start_self(core.open_count++, now);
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
        moneq_stop_inside(core.rank, call.clock, now);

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

void moneq_close_open_calls(void)
{
    int64_t now = tag_clock_now(&core.clock);
    while (core.rank && core.open_count) {
        core.rank->clocks[core.open[core.open_count - 1].clock].left_open = 1;
        close_call(core.open_count - 1, now);
    }
}
