/* Starting and ending a region: a rank's side of the region timers. */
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

tag_state moneq_tags;
static _Thread_local uint32_t thread_number_plus_one;

static inline uint32_t thread_number(void)
{
    if (!thread_number_plus_one)
        thread_number_plus_one = ++moneq_tags.thread_count;
    return thread_number_plus_one - 1;
}

static void write_name(size_t slot, const char *name, size_t length)
{
    char *place = memcpy(moneq_tags.node->names[slot], name, length);
    MONEQ_STORE(moneq_tags.node->name_lengths[slot], (uint32_t)length);
    /* Each name would otherwise keep a page of its own in the rank's resident memory. */
    int saved_errno = errno;
    size_t into_page = (uintptr_t)place % (size_t)sysconf(_SC_PAGESIZE);
    madvise(place - into_page, into_page + length, MADV_DONTNEED);
    errno = saved_errno;
}

/* Returns the name's slot on the node, or -1 if all are taken. A new name gets the lowest that is
 * free, so that the sampler's sums for a few regions share a few pages. */
static int claim_name(uint64_t hash, const char *name, size_t length)
{
    for (size_t slot = 0; slot < MONEQ_MAX_REGIONS; slot++) {
        uint64_t found = MONEQ_LOAD(moneq_tags.node->name_hashes[slot]);
        if (!found && MONEQ_SWAP(moneq_tags.node->name_hashes[slot], &found, hash))
            found = hash;
        if (found == hash) {
            /* Whoever finds it unwritten writes it, in case the first one died here. */
            if (MONEQ_LOAD(moneq_tags.node->name_lengths[slot]) != length)
                write_name(slot, name, length);
            return (int)slot;
        }
    }
    return -1;
}

static inline moneq_region_timer *timer_of_call(uint32_t position)
{
    return &moneq_tags.rank->timers[moneq_tags.open[position].timer];
}

static __attribute__((cold, noinline)) int add_timer(uint16_t *entry, uint64_t hash,
                                                     const char *name, size_t length)
{
    int region = claim_name(hash, name, length);
    if (region < 0)
        return MONEQ_TOO_MANY_REGIONS;
    uint32_t index = moneq_tags.rank->timer_count;
    moneq_tags.uses[index] = (region_use){.hash = hash, .lasted_ns = INT64_MAX};
    moneq_tags.rank->timers[index].region = (uint32_t)region;
    if (moneq_tags.open_count) {
        uint32_t parent = timer_of_call(moneq_tags.open_count - 1)->region;
        moneq_tags.rank->timers[index].parent = (uint16_t)(parent + 1);
    }
    MONEQ_STORE(moneq_tags.rank->timer_count, index + 1);
    *entry = (uint16_t)(index + 1);
    return MONEQ_OK;
}

static inline void start_self(uint32_t position, int64_t now)
{
    moneq_region_timer *timer = timer_of_call(position);
    timer->switched_ns = now;
    moneq_stopwatch_start(&timer->self, now);
}

static inline void stop_self(uint32_t position, int64_t now)
{
    moneq_region_timer *timer = timer_of_call(position);
    timer->switched_ns = now;
    moneq_stopwatch_stop(&timer->self, now);
}

/* Short calls leave part of the budget to the long ones, whose edges could otherwise go unread. */
static __attribute__((cold, noinline)) void request_sample(int64_t now, int64_t lasted_ns)
{
    moneq_request_sample(moneq_tags.node, now, lasted_ns < moneq_tags.rare_ns / 2,
                         moneq_tags.pid_namespace);
}

static inline int open_region(const char *name, size_t length, uint64_t hash)
{
    uint16_t *entry = look_up(hash);
    if (!*entry && add_timer(entry, hash, name, length) != MONEQ_OK)
        return MONEQ_TOO_MANY_REGIONS;
    uint32_t index = *entry - 1u;
    region_use *use = &moneq_tags.uses[index];
    if (moneq_tags.open_count == MONEQ_MAX_OPEN) {
        use->refused++;
        return MONEQ_TOO_MANY_OPEN;
    }
    moneq_region_timer *timer = &moneq_tags.rank->timers[index];
    uint32_t thread = thread_number();
    int64_t now = tag_clock_now(&moneq_tags.clock);
    if (use->depth++ == 0)
        moneq_start_inside(moneq_tags.rank, index, now);
    if (moneq_tags.open_count)
        stop_self(moneq_tags.open_count - 1, now);
    moneq_tags.open[moneq_tags.open_count] = (open_call){now, index, thread};
    start_self(moneq_tags.open_count++, now);
    MONEQ_STORE(timer->calls, timer->calls + 1);
    use->is_rare = now - use->started_ns >= moneq_tags.rare_ns;
    use->started_ns = now;
    if (use->is_rare && use->lasted_ns >= moneq_tags.brief_ns)
        request_sample(now, use->lasted_ns);
    return MONEQ_OK;
}

static inline __attribute__((always_inline)) void close_call(uint32_t position, int64_t now)
{
    open_call call = moneq_tags.open[position];
    moneq_region_timer *timer = &moneq_tags.rank->timers[call.timer];
    if (position == --moneq_tags.open_count) {
        stop_self(position, now);
        if (position)
            start_self(position - 1, now);
    } else {
        memmove(&moneq_tags.open[position], &moneq_tags.open[position + 1],
                (moneq_tags.open_count - position) * sizeof(open_call));
    }
    if (--moneq_tags.uses[call.timer].depth == 0)
        moneq_stop_inside(moneq_tags.rank, call.timer, now);

    /* The count moves last, because a reader believes every call below it. */
    uint64_t logged = moneq_tags.rank->call_count;
    if (logged < moneq_tags.call_limit) {
        moneq_tags.rank->calls[logged] =
            (moneq_call){call.start_ns, now, timer->region, call.thread};
        MONEQ_STORE(moneq_tags.rank->call_count, logged + 1);
    }
}

/* Finds this thread's latest open call of the region, or else any thread's. */
static inline uint32_t find_call(uint32_t timer)
{
    uint32_t thread = thread_number(), latest = MONEQ_MAX_OPEN;
    for (uint32_t position = moneq_tags.open_count; position-- > 0;) {
        if (moneq_tags.open[position].timer != timer)
            continue;
        if (moneq_tags.open[position].thread == thread)
            return position;
        if (latest == MONEQ_MAX_OPEN)
            latest = position;
    }
    return latest;
}

static inline int close_region(uint64_t hash)
{
    uint32_t entry = *look_up(hash);
    if (!entry) { /* A start that found no free name has already said so. */
        int is_full = MONEQ_LOAD(moneq_tags.node->faults) & (1u << -MONEQ_TOO_MANY_REGIONS);
        return is_full ? MONEQ_TOO_MANY_REGIONS : MONEQ_NOT_OPEN;
    }
    region_use *use = &moneq_tags.uses[entry - 1];
    if (use->refused) {
        use->refused--;
        return MONEQ_TOO_MANY_OPEN;
    }
    if (!use->depth)
        return MONEQ_NOT_OPEN;
    uint32_t position = find_call(entry - 1);
    int64_t now = tag_clock_now(&moneq_tags.clock);
    int64_t lasted_ns = now - moneq_tags.open[position].start_ns;
    close_call(position, now);
    use->lasted_ns = lasted_ns;
    if (lasted_ns >= moneq_tags.brief_ns && (use->is_rare || lasted_ns >= moneq_tags.rare_ns))
        request_sample(now, lasted_ns);
    return MONEQ_OK;
}

static __attribute__((cold, noinline)) void warn_of_fault(int status, const char *name,
                                                          size_t length)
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
    moneq_say_directly(line);
}

int moneq_is_tagging(void)
{
    return MONEQ_LOAD(moneq_tags.rank) || (moneq_join_wrapper() && MONEQ_LOAD(moneq_tags.rank));
}

static inline __attribute__((always_inline)) int tag(int is_start, const char *name, size_t length)
{
    if (!__atomic_load_n(&moneq_tags.rank, __ATOMIC_RELAXED) && !moneq_is_tagging())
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
    int is_good = name && length <= MONEQ_MAX_NAME, status = MONEQ_OK, is_first_fault = 0;
    lock_tags();
    if (moneq_tags.rank && !is_good)
        status = MONEQ_BAD_NAME;
    else if (moneq_tags.rank)
        status = is_start ? open_region(name, length, hash) : close_region(hash);
    if (status != MONEQ_OK) {
        uint32_t bit = 1u << -status;
        is_first_fault =
            !(__atomic_fetch_or(&moneq_tags.node->faults, bit, __ATOMIC_RELAXED) & bit);
    }
    unlock_tags();
    if (is_first_fault)
        warn_of_fault(status, name, length);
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
    int64_t now = tag_clock_now(&moneq_tags.clock);
    while (moneq_tags.rank && moneq_tags.open_count) {
        timer_of_call(moneq_tags.open_count - 1)->left_open = 1;
        close_call(moneq_tags.open_count - 1, now);
    }
}
