/* Finalize, with MPI or alone, and the ways in which a run ends without it. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "session/bundle.h"
#include "regions/timers.h"
#include "session/session.h"

#define RANKS_PATIENCE_MS 500
#define MERGE_PATIENCE_NS (2000 * MONEQ_MS)
#define LONGEST_OUTPUT_PAUSE_NS (500 * MONEQ_MS)

typedef struct {
    session *run;
    bundle own;
    int has_failed;
} writing;

void depart(session *run)
{
    const char *marker = record_get(&run->run, "marker");
    if (run->way != GATHERED || run->has_departed++ || !marker || run->world->size == 1)
        return;
    int fd = make_private_folder(record_text(&run->run, "parts"))
                 ? -1
                 : open(marker, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd >= 0)
        close(fd);
    /* Only as a last resort, since some MPIs complain of a message that nobody receives. */
    if ((fd < 0 || run->is_output_unshared || run->world->is_alerted) && !run->is_exiting)
        team_alert(run->world);
}

static void depart_and_detach(session *run)
{
    /* The merge removes the marker, and waits only for ranks that are still attached.
     * So a rank stays attached for as long as it might write the marker or need to see it. */
    depart(run);
    moneq_detach();
}

void leave(session *run, int64_t patience_ms)
{
    RECORD(outcome);
    depart_and_detach(run);
    rescue(run, patience_ms, &outcome);
    const char *summary = record_get(&outcome, "summary");
    if (run->way == HOSTED) /* The last to leave does. */
        run->is_speaker = record_get(&outcome, "speaks") != NULL;
    RECORD_EACH (problem, &outcome, "problem")
        if (run->is_speaker)
            moneq_say("%s", problem);
    if (summary && !record_get(&run->run, "quiet"))
        moneq_say("%s", summary);
    else if (summary && !record_get(&outcome, "is_complete"))
        moneq_say("the run did not end normally. What it measured is in %s.",
                  record_text(&outcome, "path"));
    record_join(&run->result, &outcome);
}

void await_output(session *run, int64_t until_ns)
{
    const char *output = record_text(&run->run, "output");
    int64_t pause_ns = 10 * MONEQ_MS;
    while (!record_get(&run->result, "path") && !moneq_trouble) {
        if (access(output, F_OK) == 0)
            record_add(&run->result, "path", output);
        else if (moneq_now_ns() >= until_ns)
            return;
        else
            moneq_wait(-1, 0, pause_ns);
        pause_ns += pause_ns < LONGEST_OUTPUT_PAUSE_NS ? pause_ns / 4 : 0;
    }
}

static void refuse_with_promise(session *run, int is_shared, const char *why)
{
    RECORD(line);
    record_format(&line, "text", "%s. The agents write %s once every rank has ended.", why,
                  record_text(&run->run, "output"));
    refuse(run, is_shared, record_text(&line, "text"));
}

static int close_without_gather(session *run, const char *why)
{
    moneq_trouble = 0;
    refuse_with_promise(run, 1, why);
    leave(run, RANKS_PATIENCE_MS);
    await_output(run, moneq_now_ns() + MERGE_PATIENCE_NS);
    return MONEQ_OUT_OF_ORDER;
}

static void take_bundle(session *run, bundle *own)
{
    RECORD(reply);
    int has_stopped = link_ask(&run->agent, ASK_STOP, NULL, &reply) ||
                      (inherit(run) && link_ask(&run->agent, ASK_STOP, NULL, &reply));
    if (has_stopped && run->agent.file > 0) {
        *own = (bundle){.file = run->agent.file, .size = record_number(&reply, "size")};
        return;
    }
    const char *spool = record_get(&run->run, "spool");
    record_format(&run->identity, "lost", "%s, so the node is left out.%s",
                  run->agent.failure[0] ? run->agent.failure : "the rank can open no more files",
                  spool && access(spool, F_OK) == 0 ? " `moneq recover` there may get it." : "");
    link_close(&run->agent);
    bundle_of_loss(own, &run->identity);
}

static void fill(void *context, int64_t offset, char *piece, size_t size)
{
    bundle_read(&((writing *)context)->own, offset, piece, size);
}

/* After a failure the rounds go on, or the others would hang. */
static void take(void *context, const char *piece, size_t size)
{
    writing *job = context;
    record request = {.bytes = (char *)piece, .size = size};
    job->has_failed = job->has_failed || !link_ask(&job->run->agent, ASK_WRITE, &request, NULL);
}

static void write_file(writing *job, record *outcome)
{
    session *run = job->run;
    take_bundle(run, &job->own);
    team_gather_in_rounds(run->leaders, &(team_stream){job->own.size, fill, take, job});
    if (run->leaders->rank ||
        (!job->has_failed && link_ask(&run->agent, ASK_PUBLISH, NULL, outcome)))
        return;
    if (job->own.file)
        record_format(outcome, "failure", "cannot write %s: %s.", record_text(&run->run, "output"),
                      run->agent.failure);
    else
        record_copy(outcome, "failure", &run->identity, "lost");
}

/* The writer failed. The bundles go to files, and any living agent may merge them. */
static void fall_back(session *run, const bundle *own, record *outcome)
{
    RECORD(saved);
    RECORD(problems);
    moneq_detach();
    if (!team_total(run->world, own->file != 0)) {
        record_format(&saved, "failure", "%s No file was written.",
                      record_text(outcome, "failure"));
        record_clear(outcome);
        record_join(outcome, &saved);
        return;
    }
    if (run->leaders && !run->agent.socket)
        bundle_save(own, &run->run, run->leaders->rank, &saved);
    team_barrier(run->world);
    if (!moneq_trouble)
        rescue(run, RANKS_PATIENCE_MS, &saved);
    int merger = team_first(run->world, record_get(&saved, "path") != NULL);
    if (merger >= 0) {
        team_broadcast(run->world, &saved, merger);
        record_clear(outcome);
        record_join(outcome, &saved);
        return;
    }
    team_collect(run->world, &saved, "problem", "", &problems);
    record_copy(outcome, "failure", &problems, "text");
}

static int gather(session *run, record *outcome)
{
    writing job = {.run = run};
    team_barrier(run->world);
    if (run->leaders && !moneq_trouble)
        write_file(&job, outcome);
    team_broadcast(run->world, outcome, 0);
    if (!record_get(outcome, "path") && !moneq_trouble)
        fall_back(run, &job.own, outcome);
    int is_own_lost = run->leaders && (!job.own.file || run->has_heir);
    int has_lost_agent = team_total(run->world, is_own_lost) != 0;
    bundle_clear(&job.own);
    return has_lost_agent ? MONEQ_NO_AGENT : record_get(outcome, "path") ? MONEQ_OK : MONEQ_NO_FILE;
}

int close_gathered(session *run)
{
    RECORD(outcome);
    moneq_finish();
    if (!record_get(&run->run, "output")) { /* The program wants no file. */
        leave(run, RANKS_PATIENCE_MS);
        return MONEQ_OK;
    }
    if (run->world->mpi && !run->world->mpi->is_running())
        return close_without_gather(run, "MPI was finalized before moneq. Swap the two calls");
    int status = gather(run, &outcome);
    if (moneq_trouble == MONEQ_DESERTED)
        return close_without_gather(run, "a rank left without calling Finalize");
    if (moneq_trouble) { /* The agent saves the run by itself. */
        RECORD(line);
        depart_and_detach(run);
        record_format(&line, "why", "the gather failed (%s)", moneq_trouble_text);
        if (moneq_trouble == MONEQ_FAILED)
            refuse_with_promise(run, 0, record_text(&line, "why"));
        return MONEQ_FAILED;
    }
    moneq_detach();
    link_dismiss(&run->agent);
    record_copy(&run->result, "path", &outcome, "path");

    /* The summary holds the failures. */
    int is_summed_up = record_get(&outcome, "summary") && !record_get(&run->run, "quiet");
    if (is_summed_up && run->is_speaker)
        moneq_say("%s", record_get(&outcome, "summary"));
    run->is_speaker &= !is_summed_up;
    RECORD_EACH (failure, &outcome, "failure")
        refuse(run, 1, failure);
    return !status && record_get(&run->result, "error") ? MONEQ_STRICT_FAILURE : status;
}
