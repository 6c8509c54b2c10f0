/* A program under `moneq run` joins the run that is open. moneq/cli/run.py sets the variables. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "regions/timers.h"
#include "api/core.h"

enum { UNTRIED, JOINED, APART };

static int state;

const char *moneq_wrapper_output(void)
{
    return getenv("_MONEQ_OUTPUT");
}

static int attach(void)
{
    const char *clocks = getenv("_MONEQ_CLOCKS");
    if (!clocks || !*clocks)
        return APART;
    int error = moneq_attach_spare(clocks, moneq_launcher_place(NULL).rank);
    /* The variable also reaches other nodes, and jobs that outlive the run. */
    if (error && error != ENOENT)
        moneq_say_plainly("a process cannot join the run of `moneq run`, so its tags are ignored. "
                          "Start `moneq run` once for each rank, as the same user.");
    return error ? APART : JOINED;
}

int moneq_join_wrapper(void)
{
    static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;
    if (MONEQ_LOAD(state) == UNTRIED) {
        int saved_errno = errno;
        pthread_mutex_lock(&joining);
        if (MONEQ_LOAD(state) == UNTRIED)
            MONEQ_STORE(state, attach());
        pthread_mutex_unlock(&joining);
        errno = saved_errno;
    }
    return MONEQ_LOAD(state) == JOINED;
}

void moneq_shun_wrapper(void)
{
    MONEQ_STORE(state, APART);
}
