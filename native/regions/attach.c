/* Maps the node's timer file into a rank, reads from it, and unmaps it. */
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

#define EXIT_LOCK_TIMEOUT_NS (1000 * MONEQ_MS)

/* A forked child is no rank, and the thread that held the lock is not there. */
static void forget_run(void)
{
    moneq_tags.rank = moneq_tags.attached = NULL;
    moneq_tags.lock = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_run);
}

/* A spare slot may hold the timers of an earlier program, which may have died with regions open. */
static void adopt_timers(moneq_rank *rank)
{
    tag_clock_reset(&moneq_tags.clock);
    int64_t now = tag_clock_now(&moneq_tags.clock);
    memset(moneq_tags.lookup, 0, sizeof moneq_tags.lookup);
    moneq_tags.open_count = 0;
    for (uint32_t index = 0; index < rank->timer_count; index++) {
        moneq_region_timer *timer = &rank->timers[index];
        moneq_tags.uses[index] = (region_use){.hash = moneq_tags.node->name_hashes[timer->region],
                                              .lasted_ns = INT64_MAX};
        *look_up(moneq_tags.uses[index].hash) = (uint16_t)(index + 1);
        if (timer->self & 1)
            moneq_stopwatch_stop(&timer->self, now);
        if (timer->inside & 1) {
            moneq_stop_inside(rank, index, now);
            timer->left_open = 1;
        }
    }
}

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
    if (node->magic != MONEQ_TIMERS_MAGIC || index >= MONEQ_LOAD(node->rank_count) ||
        bytes < moneq_rank_offset(node->call_limit, node->rank_limit))
        error = EPROTO;
    else if (index < 0 && (index = moneq_claim_spare_slot(node, fd, getpid(), number)) < 0)
        error = ENOSPC;
    if (error) {
        munmap(node, bytes);
        return error;
    }
    lock_tags();
    moneq_tags.node = node;
    moneq_tags.mapped_bytes = bytes;
    moneq_tags.call_limit = node->call_limit;
    /* At this pace, one region's two edges use up the budget. */
    moneq_tags.rare_ns = node->edges.slots ? 2 * node->edges.interval_ns : INT64_MAX;
    moneq_tags.brief_ns = node->edges.slots ? node->edges.refresh_ns : INT64_MAX;
    moneq_tags.pid_namespace = moneq_pid_namespace();
    moneq_tags.attached = moneq_rank_at(node, (uint32_t)index);
    adopt_timers(moneq_tags.attached);
    MONEQ_STORE(moneq_tags.rank, moneq_tags.attached);
    unlock_tags();
    return 0;
}

int moneq_attach_slot(const char *path, int64_t index, int32_t number)
{
    if (moneq_tags.attached)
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
    return moneq_attach_slot(path, index, 0);
}

int moneq_read(MonEQ_Reading *reading, int *lacks_rate)
{
    *lacks_rate = 0;
    *reading = (MonEQ_Reading){0};
    if (!moneq_is_tagging())
        return 0;
    lock_tags();
    int has_total = moneq_tags.rank && moneq_tags.node->has_total;
    for (int stream = 0; has_total && stream < MONEQ_MAX_STREAMS; stream++) {
        double joules, watts;
        *lacks_rate |= (int)MONEQ_LOAD(moneq_tags.node->live[stream].lacks_rate);
        __atomic_load(&moneq_tags.node->live[stream].energy_j, &joules, __ATOMIC_RELAXED);
        __atomic_load(&moneq_tags.node->live[stream].power_w, &watts, __ATOMIC_RELAXED);
        reading->energy_j += joules;
        reading->power_w += watts;
    }
    reading->estimated = has_total && moneq_tags.node->is_estimated;
    unlock_tags();
    return has_total;
}

void moneq_list_names(record *names)
{
    lock_tags();
    for (uint32_t index = 0; moneq_tags.rank && index < moneq_tags.rank->timer_count; index++) {
        uint32_t region = moneq_tags.rank->timers[index].region;
        record_format(names, "name", "%.*s", (int)moneq_tags.node->name_lengths[region],
                      moneq_tags.node->names[region]);
    }
    unlock_tags();
}

void moneq_close_regions(void)
{
    lock_tags();
    moneq_close_open_calls();
    unlock_tags();
}

void moneq_finish(void)
{
    lock_tags();
    if (moneq_tags.rank) {
        moneq_close_open_calls();
        MONEQ_STORE(moneq_tags.rank, NULL);
        MONEQ_STORE(moneq_tags.attached->has_finalized, 1);
    }
    unlock_tags();
}

/* A signal handler may call exit in the middle of a tag, whose lock is then never let go. */
static int lock_or_give_up(void)
{
    int64_t until_ns = moneq_now_ns() + EXIT_LOCK_TIMEOUT_NS;
    while (__atomic_test_and_set(&moneq_tags.lock, __ATOMIC_ACQUIRE)) {
        if (moneq_now_ns() > until_ns)
            return 0;
        sched_yield();
    }
    return 1;
}

void moneq_detach(void)
{
    moneq_rank *rank = moneq_tags.attached;
    if (!rank)
        return;
    int is_locked = lock_or_give_up();
    if (is_locked)
        moneq_close_open_calls();
    MONEQ_STORE(moneq_tags.rank, NULL);
    moneq_tags.attached = NULL;
    MONEQ_STORE(rank->has_left, 1);
    if (is_locked) {
        if (rank->pid)
            MONEQ_STORE(rank->pid, -1);
        munmap(moneq_tags.node, moneq_tags.mapped_bytes);
        unlock_tags();
    }
}
