/* How a problem reaches the user: as one warning, or as strict mode's error. */
#include <inttypes.h>
#include <sys/utsname.h>

#include "session/session.h"

const char *host_name(void)
{
    static struct utsname host;
    uname(&host);
    return host.nodename;
}

void report_problem(session *run, int is_shared, const char *problem)
{
    if (run->is_strict)
        record_add(&run->result, "error", problem);
    if ((run->is_reporter || !is_shared) && !(run->is_strict && run->raises))
        moneq_say("%s", problem);
}

int share_problems(session *run, const record *problems)
{
    RECORD(collected);
    comm_collect(run->world, problems, "problem", host_name(), &collected);
    const char *sender = record_get(&collected, "sender"), *count = record_get(&collected, "count");
    RECORD_EACH (text, &collected, "text") {
        RECORD(line);
        int64_t senders = strtoimax(count, NULL, 10);
        if (senders >= run->nodes)
            record_add(&line, "text", text);
        else if (senders > 1)
            record_format(&line, "text", "on %s and %" PRId64 " more: %s", sender, senders - 1,
                          text);
        else
            record_format(&line, "text", "on %s: %s", sender, text);
        report_problem(run, 1, record_text(&line, "text"));
        sender = record_next(&collected, "sender", sender);
        count = record_next(&collected, "count", count);
    }
    if (!collected.size)
        return !moneq_step_error;
    run->status = (int)comm_min(run->world, run->status);
    if (run->is_strict && !run->status)
        run->status = MONEQ_STRICT_FAILURE;
    return !moneq_step_error && !run->is_strict;
}

void report_lost_agent(session *run, record *problems)
{
    record_format(problems, "problem", "%s. The node is not measured.", run->agent.failure);
    run->status = MONEQ_NO_AGENT;
    agent_dismiss(&run->agent);
}
