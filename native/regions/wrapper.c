/* A program under `moneq run` joins the run that is open. moneq/cli/run.py sets the variables. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "api/core.h"

enum { UNTRIED, JOINED, NOT_JOINED };

static int state;

const char *moneq_wrapper_output(void)
{
    return getenv("_MONEQ_OUTPUT");
}

static int attach_to_wrapper(void)
{
    const char *timer_path = getenv("_MONEQ_CLOCKS");
    if (!timer_path || !*timer_path)
        return NOT_JOINED;
    int error = moneq_attach_slot(timer_path, -1, moneq_read_launcher(NULL).rank);
    /* The variable also reaches other nodes, and jobs that outlive the run. */
    if (error && error != ENOENT)
        moneq_say_directly("a process cannot join the run of `moneq run`, so its tags are ignored. "
                           "Start `moneq run` once for each rank, as the same user.");
    return error ? NOT_JOINED : JOINED;
}

int moneq_join_wrapper(void)
{
    static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;
    if (MONEQ_LOAD(state) == UNTRIED) {
        int saved_errno = errno;
        pthread_mutex_lock(&joining);
        if (MONEQ_LOAD(state) == UNTRIED)
            MONEQ_STORE(state, attach_to_wrapper());
        pthread_mutex_unlock(&joining);
        errno = saved_errno;
    }
    return MONEQ_LOAD(state) == JOINED;
}

void moneq_ignore_wrapper(void)
{
    MONEQ_STORE(state, NOT_JOINED);
}
