/* How a tag asks for a sample now, so that a region's edge is read and not interpolated.
 *
 * A node's ranks share one budget: a request for each regular tick, and a few in reserve. */
#ifndef MONEQ_EDGES_H
#define MONEQ_EDGES_H

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "regions/timers.h"

/* Its default is to be ignored, so it could harm no process that it reached by mistake. */
#define MONEQ_EDGE_SIGNAL SIGURG
#define MONEQ_EDGE_RESERVE 16

/* Ids mean the same to two processes only if this is equal. */
static inline uint64_t moneq_pid_space(void)
{
    struct stat space;
    int saved_errno = errno, is_known = stat("/proc/self/ns/pid", &space) == 0;
    errno = saved_errno;
    return is_known ? (uint64_t)space.st_ino : 0;
}

/* Takes a request out of the budget, unless that would leave fewer than `kept`. */
static inline int moneq_spend(int64_t *due_ns, int64_t now_ns, int64_t interval_ns, int kept)
{
    int64_t due = MONEQ_LOAD(*due_ns);
    return due - now_ns < (MONEQ_EDGE_RESERVE - kept) * interval_ns &&
           MONEQ_SWAP(*due_ns, &due, (due > now_ns ? due : now_ns) + interval_ns);
}

/* The first stream from `slot` on that waits for requests, or -1. */
static inline int moneq_listener(moneq_node *node, uint32_t slot, int64_t now_ns, uint64_t space)
{
    for (; slot < node->edges.slots && slot < MONEQ_MAX_STREAMS; slot++)
        if (MONEQ_LOAD(node->live[slot].listens_until_ns) > now_ns &&
            node->live[slot].pid_space == space)
            return (int)slot;
    return -1;
}

static inline void moneq_wake(moneq_live *live)
{
    int saved_errno = errno;
    syscall(SYS_tgkill, live->pid, live->thread_id, MONEQ_EDGE_SIGNAL);
    errno = saved_errno;
}

/* A rank wakes one stream, however many there are. That one passes it on. */
static inline void moneq_ask(moneq_node *node, int64_t now_ns, int is_minor, uint64_t space)
{
    moneq_edges *edges = &node->edges;
    if (now_ns - MONEQ_LOAD(edges->asked_ns) < edges->refresh_ns / 4 ||
        !moneq_spend(&edges->due_ns, now_ns, edges->interval_ns, is_minor * MONEQ_EDGE_RESERVE / 2))
        return;
    MONEQ_STORE(edges->asked_ns, now_ns);
    int slot = moneq_listener(node, 0, now_ns, space);
    if (slot >= 0)
        moneq_wake(&node->live[slot]);
}

static inline void moneq_pass_on(moneq_node *node, int own_slot, int64_t now_ns)
{
    uint64_t space = node->live[own_slot].pid_space;
    int slot = moneq_listener(node, 0, now_ns, space);
    if (slot == own_slot)
        while ((slot = moneq_listener(node, (uint32_t)slot + 1, now_ns, space)) >= 0)
            moneq_wake(&node->live[slot]);
}

#endif
