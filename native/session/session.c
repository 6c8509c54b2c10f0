/* The one session that a process can have: which way it takes, and its end at exit or in a fork. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "regions/timers.h"
#include "session/session.h"

#define EXIT_PATIENCE_MS 500
#define SETTING_PREFIX "moneq_"

static session current;
static char is_busy; /* Held by Initialize or Finalize. Nobody waits for it. */
/* Tags and reads look at these from any thread. */
static int is_open, is_monitor, idle_status = MONEQ_OUT_OF_ORDER;

static int begin(void)
{
    if (__atomic_test_and_set(&is_busy, __ATOMIC_ACQUIRE))
        return 0;
    moneq_trouble = 0;
    return 1;
}

static int end(int status)
{
    int has_no_run = current.way == NO_RUN;
    MONEQ_STORE(is_open, !has_no_run);
    MONEQ_STORE(is_monitor, current.is_monitor && !has_no_run && current.way != DORMANT);
    MONEQ_STORE(idle_status, has_no_run ? MONEQ_OUT_OF_ORDER : current.status);
    __atomic_clear(&is_busy, __ATOMIC_RELEASE);
    return status;
}

int moneq_idle_status(void)
{
    return MONEQ_LOAD(idle_status);
}

int moneq_is_open(void)
{
    return MONEQ_LOAD(is_open);
}

int moneq_is_monitor(void)
{
    return MONEQ_LOAD(is_monitor);
}

int moneq_was_strict(void)
{
    return current.is_strict;
}

const char *moneq_result(const char *key)
{
    static record joined;
    record_clear(&joined);
    RECORD_EACH (value, &current.result, key) {
        if (joined.size && strcmp(key, "error") != 0)
            break;
        record_append(&joined, "\n", joined.size != 0);
        record_append(&joined, value, strlen(value));
    }
    return joined.bytes;
}

void moneq_warn_job(const char *text)
{
    if (moneq_launcher_place(NULL).rank == 0)
        moneq_say_plainly(text);
}

/* strncasecmp would follow the program's locale, in which I may not be the capital of i. */
static int starts_with(const char *text, const char *lower)
{
    for (; *lower; text++, lower++)
        if ((*text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text) != *lower)
            return 0;
    return 1;
}

/* The one setting that is read here, since it must hold even with no agent. -1 if it is not set. */
static int strict_variable(void)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on"};
    static const char blanks[] = " \t\r\n";
    const char *text = getenv("MONEQ_STRICT") ? getenv("MONEQ_STRICT") : "";
    text += strspn(text, blanks);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        size_t length = strlen(words[i]);
        if (starts_with(text, words[i]) && !text[length + strspn(text + length, blanks)])
            return i % 2;
    }
    return -1;
}

static void forget_in_child(void)
{
    moneq_shun_wrapper();
    if (current.way != NO_RUN || moneq_wrapper_output()) {
        link_close(&current.agent);
        current.way = FORKED;
        current.status = current.is_monitor = 0;
    }
    end(0);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* What `result` holds stays, for the binding to read. */
static void let_go(session *run, int may_call_mpi)
{
    run->way = NO_RUN; /* First, as freeing the world looks like MPI's end. */
    moneq_detach();
    link_close(&run->agent);
    if (may_call_mpi) {
        team_free(&run->leaders);
        team_free(&run->node);
        team_free(&run->world);
    }
    record_clear(&run->facts);
    record_clear(&run->run);
    record_clear(&run->identity);
}

/* One rank's bad keyword stops all, or the others would wait for it for ever. */
static int is_refused(session *run, const char *refusal)
{
    RECORD(own);
    RECORD(all);
    if (refusal)
        record_add(&own, "refusal", refusal);
    record_add_number(&own, "rank", run->world->rank);
    team_collect(run->world, &own, "refusal", record_text(&own, "rank"), &all);
    if (!all.size)
        return 0;
    record_format(&run->result, "error", "on rank %s: %s", record_text(&all, "sender"),
                  record_text(&all, "text"));
    if (!run->raises && run->is_speaker)
        moneq_say("%s", record_text(&run->result, "error"));
    run->status = MONEQ_BAD_ARGUMENT;
    return 1;
}

/* If any rank is under a `moneq run`, the others must not wait for it in a run of their own. */
static int is_wrapped(session *run)
{
    if (record_get(&run->facts, "is_wrapper"))
        moneq_shun_wrapper();
    int has_joined = moneq_join_wrapper();
    if (!team_total(run->world, has_joined))
        return 0;
    run->is_monitor = has_joined && moneq_launcher_place(NULL).local_rank == 0;
    if (record_get(&run->facts, "keywords") && moneq_launcher_place(NULL).rank == 0)
        moneq_say("`moneq run` has opened the run, so its settings override the program's.");
    team_free(&run->node);
    team_free(&run->world);
    return 1;
}

static void take_facts(session *run, const moneq_caller *caller)
{
    record_append(&run->facts, caller->facts, caller->facts_bytes);
    if (!record_get(&run->facts, "python"))
        moneq_find_interpreter(&run->facts);
    record_add_number(&run->facts, "pid", getpid());
    for (char **variable = environ; variable && *variable; variable++)
        if (starts_with(*variable, SETTING_PREFIX))
            record_add(&run->facts, "setting", *variable);
}

static void open_session(session *run, const moneq_caller *caller)
{
    *run = (session){.raises = caller->hooks != NULL, .nodes = 1};
    take_facts(run, caller);
    team_open(caller->mpi, caller->comm, &run->world, &run->node);
    run->is_speaker = run->world->rank == 0;
    if (is_refused(run, caller->refusal))
        return;
    int is_strict = strict_variable();
    is_strict = is_strict < 0 ? record_get(&run->facts, "is_strict") != NULL : is_strict;
    run->is_strict = team_total(run->world, is_strict) != 0;
    if (caller->mpi && run->world->size == 1 && !record_get(&run->facts, "may_be_part") &&
        moneq_launcher_place(NULL).is_several)
        record_add(&run->facts, "is_unjoined", "1");
    if (is_wrapped(run))
        run->way = WRAPPED;
    else if (!caller->mpi && moneq_launcher_place(NULL).is_several)
        open_hosted(run);
    else
        open_gathered(run);
    record_copy(&run->result, "output", &run->run, "output");
}

static void give_up(session *run)
{
    RECORD(line);
    int trouble = moneq_trouble;
    record_format(&line, "text", "Initialize failed (%s). Nothing is measured.",
                  moneq_trouble_text);
    if (trouble == MONEQ_FAILED)
        refuse(run, 0, record_text(&line, "text"));
    run->status = trouble ? MONEQ_FAILED : run->status;
    moneq_trouble = 0;
    moneq_detach();
    link_dismiss(&run->agent);
    let_go(run, 1);
    /* A binding that raises expects no Finalize. */
    if (!run->raises || (!record_get(&run->result, "error") && trouble != MONEQ_INTERRUPTED))
        run->way = DORMANT;
}

static int refuse_second_thread(void)
{
    moneq_warn_job("two threads called Initialize or Finalize at once. Call them from one.");
    return MONEQ_OUT_OF_ORDER;
}

int moneq_open(const moneq_caller *caller)
{
    if (!begin())
        return refuse_second_thread();
    moneq_use_hooks(caller->hooks);
    record_clear(&current.result);
    if (current.way == FORKED)
        return end(MONEQ_OK);
    if (current.way != NO_RUN && current.way != DORMANT) {
        current.is_speaker |= current.way == WRAPPED && moneq_launcher_place(NULL).rank == 0;
        refuse(&current, 1, "Initialize was called again before Finalize. The open run goes on.");
        return end(MONEQ_OUT_OF_ORDER);
    }
    open_session(&current, caller);
    if (current.way == NO_RUN)
        give_up(&current);
    return end(current.status);
}

static int close_wrapped(session *run)
{
    moneq_close_regions();
    if (moneq_wrapper_output() && *moneq_wrapper_output())
        record_add(&run->result, "path", moneq_wrapper_output());
    run->way = NO_RUN;
    record_clear(&run->facts);
    return MONEQ_OK;
}

int moneq_close(int64_t patience_ms)
{
    if (!begin())
        return refuse_second_thread();
    session *run = &current;
    int status = run->status;
    record_clear(&run->result);
    switch (run->way) {
    case FORKED:
        return end(MONEQ_OK);
    case WRAPPED:
        return end(close_wrapped(run));
    case NO_RUN:
        if (moneq_launcher_place(NULL).rank == 0)
            moneq_say("Finalize was called with no run open. Call Initialize first.");
        return end(MONEQ_OUT_OF_ORDER);
    case GATHERED:
        status = close_gathered(run);
        break;
    case HOSTED:
        status = close_hosted(run, patience_ms);
        break;
    case DORMANT:
        break;
    }
    let_go(run, 1);
    return end(status);
}

void moneq_leave(int64_t patience_ms)
{
    if (!begin())
        return;
    record_clear(&current.result);
    if (current.way == GATHERED || current.way == HOSTED)
        leave(&current, patience_ms);
    if (current.way != FORKED)
        let_go(&current, 0);
    end(0);
}

void moneq_depart(void)
{
    depart(&current);
}

int moneq_ask(char kind, record *reply)
{
    return begin() && end(link_ask(&current.agent, kind, NULL, reply));
}

/* Later than an exit handler would be, so that a program's own can still call Finalize. */
__attribute__((destructor)) static void leave_at_exit(void)
{
    if (!__atomic_load_n(&is_busy, __ATOMIC_ACQUIRE)) {
        moneq_use_hooks(NULL);
        current.is_exiting = 1;
        moneq_leave(EXIT_PATIENCE_MS);
    }
}
