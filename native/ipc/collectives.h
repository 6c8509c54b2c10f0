/* The collectives that moneq needs, for any language's MPI. They carry plain bytes and integers.
 *
 * After trouble (see core.h) each returns at once, so callers look for that only where it matters.
 */
#ifndef MONEQ_TEAM_H
#define MONEQ_TEAM_H

#include "api/core.h"

typedef struct team {
    const moneq_mpi *mpi; /* null for one process on its own */
    void *handle;
    int rank, size;
    const char *marker; /* If this file appears, a rank has left, and waiting is in vain. */
    int heeds_alerts, is_alerted; /* An alert says the same. */

    /* MPI may still write to the buffers of an operation that was given up. So all of
     * them are here, and such a team is never freed. */
    int is_abandoned;
    struct team *next_abandoned;
    int64_t numbers[2];
    record mine, all, layout;
} team;

/* A team that could not be made is one process on its own. Null is for a rank with no colour. */
void team_open(const moneq_mpi *mpi, void *comm, team **world, team **node);
team *team_split(team *whole, int colour);
void team_free(team **ranks);

/* Tells this rank's neighbours in a tree, each of which is to do the same. It does not wait. */
void team_alert(team *ranks);

void team_barrier(team *ranks);
int64_t team_total(team *ranks, int64_t number);
int64_t team_lowest(team *ranks, int64_t number);
/* The lowest rank on which `holds` is true, or -1. */
int team_first(team *ranks, int holds);

void team_broadcast(team *ranks, record *fields, int root);
/* Rank 0's record grows by those of the others, in order. */
void team_gather(team *ranks, record *fields);

/* Every rank's bytes reach rank 0 in order, and in pieces of bounded size. */
typedef struct {
    int64_t size;
    void (*fill)(void *context, int64_t offset, char *piece, size_t size);
    void (*take)(void *context, const char *piece, size_t size);
    void *context;
} team_stream;
void team_gather_in_rounds(team *ranks, const team_stream *stream);

/* Gives every rank the first few different values that any has for `key`. Each `text` comes with
 * its first `sender`, and the `count` of ranks that had it. With none, this is one allreduce. */
void team_collect(team *ranks, const record *fields, const char *key, const char *sender,
                  record *collected);

/* How far this rank's monotonic clock is ahead of rank 0's, and the error bound. */
void team_clock_offset(team *ranks, int64_t *offset_ns, int64_t *error_ns);

#endif
