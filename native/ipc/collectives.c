#define _GNU_SOURCE
#include "ipc/collectives.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "regions/timers.h"

#define SPIN_NS (MONEQ_MS / 5)
#define TESTS_PER_NAP 4
#define LONGEST_NAP_NS (2 * MONEQ_MS)
#define FIRST_MARKER_PAUSE_NS (100 * MONEQ_MS)
#define LONGEST_MARKER_PAUSE_NS (5000 * MONEQ_MS)
#define MOST_MESSAGES 8
#define PINGS 8
/* Small rounds keep a rank's memory small. A large job needs larger ones, to have few. */
#define ROUND_BYTES_PER_NODE (16 * 1024)
#define FEWEST_ROUND_BYTES (128 * 1024)
#define MOST_ROUND_BYTES (16 * 1024 * 1024)

static team lone = {.size = 1};
static team *abandoned;

static int64_t within(int64_t number, int64_t lowest, int64_t highest)
{
    return number < lowest ? lowest : number > highest ? highest : number;
}

static void check(int error)
{
    char text[32];
    if (error) {
        snprintf(text, sizeof text, "MPI error %d", error);
        moneq_stumble(error == MONEQ_INTERRUPTED ? error : MONEQ_FAILED, text);
    }
}

static team *team_of(const moneq_mpi *mpi, moneq_group group)
{
    team *made = group.handle ? calloc(1, sizeof *made) : NULL;
    if (!made) {
        moneq_stumble(MONEQ_FAILED, "out of memory");
        return &lone;
    }
    *made = (team){.mpi = mpi, .handle = group.handle, .rank = group.rank, .size = group.size};
    return made;
}

void team_open(const moneq_mpi *mpi, void *comm, team **world, team **node)
{
    moneq_group copy = {0}, part = {0};
    if (mpi)
        check(mpi->open(comm, &copy, &part));
    *world = mpi ? team_of(mpi, copy) : &lone;
    *node = mpi ? team_of(mpi, part) : &lone;
}

team *team_split(team *whole, int colour)
{
    moneq_group group = {0};
    int is_real = whole->mpi && !moneq_trouble;
    if (is_real)
        check(whole->mpi->split(whole->handle, colour, &group));
    return colour == MONEQ_NO_COLOUR ? NULL : is_real ? team_of(whole->mpi, group) : &lone;
}

void team_free(team **ranks)
{
    team *old = *ranks;
    *ranks = NULL;
    if (!old || !old->mpi)
        return;
    if (old->is_abandoned) {
        old->next_abandoned = abandoned;
        abandoned = old;
        return;
    }
    old->mpi->release(old->handle);
    free(old);
}

static void drop_buffers(team *ranks)
{
    if (!ranks->is_abandoned) {
        record_clear(&ranks->mine);
        record_clear(&ranks->all);
        record_clear(&ranks->layout);
    }
}

/* Sees an operation through, and returns whether it ended. It naps, where MPI would spin and take
 * the agent's core. Bulk data and pings move only while both sides keep testing, so not those. */
static int run(team *ranks, moneq_operation operation)
{
    if (moneq_trouble || ranks->is_abandoned)
        return 0;
    int is_done = 0, may_nap = operation.kind < MONEQ_GATHER;
    int64_t begun_ns = moneq_now_ns(), next_look_ns = FIRST_MARKER_PAUSE_NS;
    check(ranks->mpi->start(ranks->handle, &operation));
    while (!moneq_trouble) {
        /* MPI takes one step of a collective in each test, and the others wait for them all. */
        for (int test = 0; test < TESTS_PER_NAP && !is_done && !moneq_trouble; test++)
            check(ranks->mpi->test(ranks->handle, &is_done));
        if (is_done && !moneq_trouble)
            return 1;
        int64_t waited_ns = moneq_now_ns() - begun_ns;
        if (may_nap && waited_ns > SPIN_NS)
            moneq_wait(-1, 0, within(waited_ns / 20, 0, LONGEST_NAP_NS));
        else
            sched_yield();
        if (ranks->heeds_alerts && waited_ns > FIRST_MARKER_PAUSE_NS) {
            check(ranks->mpi->find_alert(ranks->handle, &ranks->is_alerted));
            if (ranks->is_alerted)
                moneq_stumble(MONEQ_DESERTED, "a rank has left");
        }
        if (ranks->marker && waited_ns > next_look_ns) {
            /* Ever more rarely: every waiting rank asks the shared file system. */
            next_look_ns = waited_ns + within(waited_ns, 0, LONGEST_MARKER_PAUSE_NS);
            if (access(ranks->marker, F_OK) == 0)
                moneq_stumble(MONEQ_DESERTED, "a rank has left");
        }
    }
    ranks->is_abandoned = 1;
    return 0;
}

void team_alert(team *ranks)
{
    if (!ranks->mpi || !ranks->mpi->is_running())
        return;
    if (ranks->rank)
        ranks->mpi->alert(ranks->handle, (ranks->rank - 1) / 2);
    int64_t first = 2 * (int64_t)ranks->rank + 1;
    for (int64_t child = first; child < first + 2 && child < ranks->size; child++)
        ranks->mpi->alert(ranks->handle, (int)child);
}

void team_barrier(team *ranks)
{
    if (ranks->size > 1)
        run(ranks, (moneq_operation){.kind = MONEQ_BARRIER});
}

static int64_t reduce(team *ranks, int kind, int64_t number)
{
    if (ranks->size == 1 || ranks->is_abandoned)
        return number;
    int64_t *numbers = ranks->numbers;
    numbers[0] = number;
    moneq_operation operation = {.kind = kind, .bytes = 8, .mine = numbers, .all = numbers + 1};
    return run(ranks, operation) ? numbers[1] : number;
}

int64_t team_total(team *ranks, int64_t number)
{
    return reduce(ranks, MONEQ_SUM, number);
}

int64_t team_lowest(team *ranks, int64_t number)
{
    return reduce(ranks, MONEQ_LOWEST, number);
}

int team_first(team *ranks, int holds)
{
    int64_t first = team_lowest(ranks, holds ? ranks->rank : ranks->size);
    return first < ranks->size && !moneq_trouble ? (int)first : -1;
}

static int pass(team *ranks, int kind, int peer, void *buffer, size_t bytes)
{
    return run(ranks,
               (moneq_operation){.kind = kind, .peer = peer, .bytes = (int)bytes, .mine = buffer});
}

void team_broadcast(team *ranks, record *fields, int root)
{
    if (ranks->size == 1 || ranks->is_abandoned)
        return;
    ranks->numbers[0] = (int64_t)fields->size;
    if (!pass(ranks, MONEQ_BROADCAST, root, ranks->numbers, 8))
        return;
    size_t size = (size_t)ranks->numbers[0];
    char *buffer = record_extend(&ranks->mine, size);
    if (buffer && size && ranks->rank == root)
        memcpy(buffer, fields->bytes, size);
    if (!size || pass(ranks, MONEQ_BROADCAST, root, buffer, size)) {
        record_clear(fields);
        record_join(fields, &ranks->mine);
    }
    drop_buffers(ranks);
}

/* All ranks' bytes form one stream, in which rank N's begin at edges[N]. This gathers a window. */
static void gather_window(team *ranks, const team_stream *stream, const int64_t *edges,
                          int64_t start, int64_t end)
{
    int64_t from = within(edges[ranks->rank], start, end);
    size_t bytes = (size_t)(within(edges[ranks->rank + 1], start, end) - from);
    ranks->mine.size = ranks->all.size = 0;
    char *mine = record_extend(&ranks->mine, bytes);
    if (!mine)
        return;
    if (bytes)
        stream->fill(stream->context, from - edges[ranks->rank], mine, bytes);
    if (ranks->size == 1) {
        stream->take(stream->context, mine, bytes);
        return;
    }
    moneq_operation operation = {.kind = MONEQ_GATHER, .bytes = (int)bytes, .mine = mine};
    if (ranks->rank == 0) {
        operation.all = record_extend(&ranks->all, (size_t)(end - start));
        operation.counts = (int *)(edges + ranks->size + 1);
        operation.places = operation.counts + ranks->size;
        for (int rank = 0; rank < ranks->size; rank++) {
            int64_t first = within(edges[rank], start, end);
            operation.places[rank] = (int)(first - start);
            operation.counts[rank] = (int)(within(edges[rank + 1], start, end) - first);
        }
    }
    if (run(ranks, operation) && ranks->rank == 0)
        stream->take(stream->context, operation.all, (size_t)(end - start));
}

void team_gather_in_rounds(team *ranks, const team_stream *stream)
{
    if (moneq_trouble || ranks->is_abandoned)
        return;
    size_t count = (size_t)ranks->size;
    int64_t *edges = (int64_t *)record_extend(&ranks->layout, (count + 1) * sizeof(int64_t) +
                                                                  2 * count * sizeof(int));
    if (!edges)
        return;
    edges[0] = 0;
    edges[1] = ranks->numbers[0] = stream->size;
    moneq_operation sizes = {MONEQ_ALLGATHER, .bytes = 8, .mine = ranks->numbers, .all = edges + 1};
    if (count == 1 || run(ranks, sizes)) {
        for (size_t rank = 0; rank < count; rank++)
            edges[rank + 1] += edges[rank];
        int64_t round = within(ROUND_BYTES_PER_NODE * (int64_t)count, FEWEST_ROUND_BYTES,
                               MOST_ROUND_BYTES);
        for (int64_t start = 0; start < edges[count] && !moneq_trouble; start += round)
            gather_window(ranks, stream, edges, start, within(start + round, 0, edges[count]));
    }
    drop_buffers(ranks);
}

typedef struct {
    const record *own;
    record gathered;
} gathering;

static void fill_from_record(void *context, int64_t offset, char *piece, size_t size)
{
    memcpy(piece, ((gathering *)context)->own->bytes + offset, size);
}

static void take_into_record(void *context, const char *piece, size_t size)
{
    record_append(&((gathering *)context)->gathered, piece, size);
}

void team_gather(team *ranks, record *fields)
{
    gathering both = {.own = fields};
    team_stream stream = {(int64_t)fields->size, fill_from_record, take_into_record, &both};
    team_gather_in_rounds(ranks, &stream);
    if (ranks->rank == 0) {
        record_clear(fields);
        *fields = both.gathered;
    }
}

void team_collect(team *ranks, const record *fields, const char *key, const char *sender,
                  record *collected)
{
    for (int count = 0; count < MOST_MESSAGES; count++) {
        RECORD(message);
        const char *pending = record_get(fields, key);
        while (pending && record_has(collected, "text", pending))
            pending = record_next(fields, key, pending);
        int root = team_first(ranks, pending != NULL);
        if (root < 0)
            return;
        record_add(&message, "text", pending ? pending : "");
        record_add(&message, "sender", sender);
        team_broadcast(ranks, &message, root);
        int is_ours = record_has(fields, key, record_text(&message, "text"));
        record_add_number(&message, "count", team_total(ranks, is_ours));
        if (!moneq_trouble)
            record_join(collected, &message);
    }
}

static void tell_time(team *ranks, int child, int64_t offset_ns, int64_t error_ns)
{
    for (int ping = 0; ping < PINGS && pass(ranks, MONEQ_RECEIVE, child, ranks->numbers, 0);
         ping++) {
        ranks->numbers[0] = moneq_now_ns() - offset_ns;
        ranks->numbers[1] = error_ns;
        pass(ranks, MONEQ_SEND, child, ranks->numbers, sizeof ranks->numbers);
    }
}

static void ask_time(team *ranks, int parent, int64_t *offset_ns, int64_t *error_ns)
{
    for (int ping = 0; ping < PINGS; ping++) {
        int64_t sent_ns = moneq_now_ns();
        pass(ranks, MONEQ_SEND, parent, ranks->numbers, 0);
        if (!pass(ranks, MONEQ_RECEIVE, parent, ranks->numbers, sizeof ranks->numbers))
            return;
        int64_t half_trip_ns = (moneq_now_ns() - sent_ns + 1) / 2;
        if (ping == 0 || half_trip_ns + ranks->numbers[1] < *error_ns) {
            *error_ns = half_trip_ns + ranks->numbers[1];
            *offset_ns = sent_ns + half_trip_ns - ranks->numbers[0];
        }
    }
}

void team_clock_offset(team *ranks, int64_t *offset_ns, int64_t *error_ns)
{
    /* Down a binomial tree, so that the time grows with the logarithm of the nodes. */
    *offset_ns = *error_ns = 0;
    for (int stride = 1; stride < ranks->size; stride *= 2) {
        if (ranks->rank < stride && ranks->rank + stride < ranks->size)
            tell_time(ranks, ranks->rank + stride, *offset_ns, *error_ns);
        else if (ranks->rank >= stride && ranks->rank < 2 * stride)
            ask_time(ranks, ranks->rank - stride, offset_ns, error_ns);
    }
}
