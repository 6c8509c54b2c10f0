/* A rank's hold on its node's clocks: taking it, looking through it, and letting go. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/core.h"
#include "regions/edges.h"
#include "regions/tag_state.h"

#define EXIT_PATIENCE_NS (1000 * MONEQ_MS)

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
            moneq_stop_inside(rank, index, now);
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

void moneq_close_regions(void)
{
    lock();
    moneq_close_open_calls();
    unlock();
}

void moneq_finish(void)
{
    lock();
    if (core.rank) {
        moneq_close_open_calls();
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
        moneq_close_open_calls();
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
