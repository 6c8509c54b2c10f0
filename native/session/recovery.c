/* A run that is saved without a gather, and a node whose agent has died. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "session/bundle.h"
#include "session/session.h"

int inherit(session *run)
{
    RECORD(request);
    agent_link heir = {0};
    const char *spool = record_get(&run->run, "spool");
    if (run->agent.socket || moneq_trouble || !spool || run->has_tried_heir++ ||
        access(spool, F_OK) != 0)
        return 0;
    record_join(&request, &run->facts);
    record_add(&request, "spool", spool);
    record_add(&request, "why", run->agent.failure);
    record_add_number(&request, "is_shown", run->way == HOSTED);
    run->has_heir = link_start(&heir, &run->facts) && link_ask(&heir, ASK_INHERIT, &request, NULL);
    if (run->has_heir)
        run->agent = heir;
    else
        link_close(&heir);
    return run->has_heir;
}

static int ask_to_save(session *run, int64_t patience_ms, record *outcome)
{
    RECORD(request);
    record_add_number(&request, "patience_ms", patience_ms);
    run->agent.extra_ms = patience_ms + record_number(&run->run, "merge_ms");
    int has_answered = link_ask(&run->agent, ASK_LEAVE, &request, outcome);
    link_close(&run->agent);
    return has_answered;
}

/* Without MPI every rank of a node finds its agent dead, and one of them must see to it. */
static int is_first_to_find(session *run)
{
    RECORD(own);
    record_format(&own, "mark", "%s/reported", record_text(&run->run, "spool"));
    int mark = open(record_text(&own, "mark"), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (mark >= 0)
        close(mark);
    if (mark >= 0 || errno == EEXIST)
        return mark >= 0;
    /* The spool is gone. Either an heir has saved it already, or something wiped it. */
    record_format(&own, "bundle", "%s/node-%d.bundle", record_text(&run->run, "parts"),
                  (int)record_number(&run->run, "node"));
    return run->is_monitor && access(record_text(&own, "bundle"), F_OK) != 0 &&
           access(record_text(&run->run, "output"), F_OK) != 0;
}

/* So that the other nodes of a job without MPI do not wait for this one. */
static void leave_notice(session *run, const char *why)
{
    RECORD(told);
    RECORD(saved);
    bundle notice = {0};
    record_join(&told, &run->run);
    record_format(&told, "lost", "%s, so the node is left out.", why);
    bundle_of_loss(&notice, &told);
    bundle_save(&notice, &run->run, (int)record_number(&run->run, "node"), &saved);
    bundle_clear(&notice);
}

void rescue(session *run, int64_t patience_ms, record *outcome)
{
    RECORD(lost);
    RECORD(saved);
    int is_hosted = run->way == HOSTED, had_agent = run->agent.socket != 0;
    if ((!is_hosted && !run->is_monitor) || (had_agent && ask_to_save(run, patience_ms, outcome)))
        return;
    record_add(&lost, "why", run->agent.failure);
    const char *why = record_text(&lost, "why");
    int sees_to_it = !is_hosted || is_first_to_find(run);
    int is_saved = sees_to_it && inherit(run) && ask_to_save(run, patience_ms, &saved);
    if (is_hosted && (is_saved || !sees_to_it)) {
        record_format(outcome, "problem", "%s, so the node's energy ends there.", why);
        record_add(outcome, "may_be_saved", "1");
    } else if (!is_saved && (had_agent || is_hosted)) {
        record_format(outcome, "problem", "%s. To get what is left, run `moneq recover` on %s, on "
                      "this node.", why, record_text(&run->run, "output"));
        if (is_hosted && record_get(&run->run, "run"))
            leave_notice(run, why);
    }
    if (is_hosted)
        record_add(outcome, "is_lost", "1");
    if (sees_to_it)
        record_add(outcome, "speaks", "1");
    record_join(outcome, &saved);
}
