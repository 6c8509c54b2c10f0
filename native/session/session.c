/* The one session that a process can have: its mode, and its end at exit or in a fork. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "session/session.h"

#define EXIT_TIMEOUT_MS 500
#define SETTING_PREFIX "moneq_"

static session current;
static char is_busy; /* Held by Initialize or Finalize. Nobody waits for it. */
/* Tags and reads look at these from any thread. */
static int is_open, is_monitor, idle_status = MONEQ_OUT_OF_ORDER;

/* Starts a step of the life cycle. Returns 0 if another thread is in one. */
static int begin_step(void)
{
    if (__atomic_test_and_set(&is_busy, __ATOMIC_ACQUIRE))
        return 0;
    moneq_step_error = 0;
    return 1;
}

/* Ends the step, publishes its outcome to other threads, and returns `status`. */
static int end_step(int status)
{
    int has_no_run = current.mode == MODE_NONE;
    MONEQ_STORE(is_open, !has_no_run);
    MONEQ_STORE(is_monitor, current.is_monitor && !has_no_run && current.mode != MODE_FAILED);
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

int moneq_may_be_guest(void)
{
    return !__atomic_load_n(&is_busy, __ATOMIC_ACQUIRE) &&
           (!moneq_is_open() || current.mode == MODE_FORKED);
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
        if (joined.size)
            record_append(&joined, "\n", 1);
        record_append(&joined, value, strlen(value));
    }
    return joined.bytes;
}

void moneq_warn_job(const char *text)
{
    if (moneq_read_launcher(NULL).rank == 0)
        moneq_say_directly(text);
}

/* strncasecmp would follow the program's locale, in which I may not be the capital of i. */
static int starts_with(const char *text, const char *lower)
{
    for (; *lower; text++, lower++)
        if ((*text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text) != *lower)
            return 0;
    return 1;
}

/* Returns MONEQ_STRICT, or -1 if it is not set. It is read here, as it must hold with no agent. */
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
    if (current.mode != MODE_NONE || moneq_wrapper_output()) {
        agent_close(&current.agent);
        current.mode = MODE_FORKED;
        current.status = current.is_monitor = 0;
    }
    end_step(0);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* Frees all but `result`, which the binding has yet to read. */
static void release_session(session *run, int may_call_mpi)
{
    run->mode = MODE_NONE; /* First, as freeing the world looks like MPI's end. */
    moneq_detach();
    agent_close(&run->agent);
    if (may_call_mpi) {
        comm_free(&run->leaders);
        comm_free(&run->node);
        comm_free(&run->world);
    }
    record_clear(&run->process_info);
    record_clear(&run->run_info);
    record_clear(&run->node_info);
}

/* One rank's bad keyword stops all, or the others would wait for it for ever. */
static int is_refused(session *run, const char *refusal)
{
    RECORD(own);
    RECORD(all);
    if (refusal)
        record_add(&own, "refusal", refusal);
    record_add_number(&own, "rank", run->world->rank);
    comm_collect(run->world, &own, "refusal", record_text(&own, "rank"), &all);
    if (!all.size)
        return 0;
    record_format(&run->result, "error", "on rank %s: %s", record_text(&all, "sender"),
                  record_text(&all, "text"));
    if (!run->raises && run->is_reporter)
        moneq_say("%s", record_text(&run->result, "error"));
    run->status = MONEQ_BAD_ARGUMENT;
    return 1;
}

/* If any rank is under a `moneq run`, the others must not wait for it in a run of their own. */
static int is_wrapped(session *run)
{
    if (record_get(&run->process_info, "is_wrapper"))
        moneq_ignore_wrapper();
    int has_joined = moneq_join_wrapper();
    if (!comm_sum(run->world, has_joined))
        return 0;
    run->is_monitor = has_joined && moneq_read_launcher(NULL).local_rank == 0;
    if (record_get(&run->process_info, "keywords") && moneq_read_launcher(NULL).rank == 0)
        moneq_say("`moneq run` has opened the run, so its settings override the program's.");
    comm_free(&run->node);
    comm_free(&run->world);
    return 1;
}

static void collect_process_info(session *run, const moneq_caller *caller)
{
    record_append(&run->process_info, caller->process_info, caller->process_info_bytes);
    if (!record_get(&run->process_info, "python"))
        moneq_find_interpreter(&run->process_info);
    record_add_number(&run->process_info, "pid", getpid());
    for (char **variable = environ; variable && *variable; variable++)
        if (starts_with(*variable, SETTING_PREFIX))
            record_add(&run->process_info, "setting", *variable);
}

static void open_session(session *run, const moneq_caller *caller)
{
    *run = (session){.raises = caller->hooks != NULL, .nodes = 1};
    collect_process_info(run, caller);
    comm_open(caller->mpi, caller->comm, &run->world, &run->node);
    run->is_reporter = run->world->rank == 0;
    if (is_refused(run, caller->refusal))
        return;
    int is_strict = strict_variable();
    if (is_strict < 0)
        is_strict = record_get(&run->process_info, "is_strict") != NULL;
    run->is_strict = comm_sum(run->world, is_strict) != 0;
    if (caller->mpi && run->world->size == 1 && !record_get(&run->process_info, "may_be_part") &&
        moneq_read_launcher(NULL).is_several)
        record_add(&run->process_info, "is_unjoined", "1");
    if (is_wrapped(run))
        run->mode = MODE_WRAPPED;
    else if (!caller->mpi && moneq_read_launcher(NULL).is_several)
        open_standalone(run);
    else
        open_with_mpi(run);
    record_copy(&run->result, "output", &run->run_info, "output");
}

static void abandon_initialize(session *run)
{
    int error = moneq_step_error;
    FORMATTED(line, "Initialize failed (%s). Nothing is measured.", moneq_step_error_text);
    if (error == MONEQ_FAILED)
        report_problem(run, 0, line);
    if (error)
        run->status = MONEQ_FAILED;
    moneq_step_error = 0;
    moneq_detach();
    agent_dismiss(&run->agent);
    release_session(run, 1);
    /* A binding that raises expects no Finalize. */
    if (!run->raises || (!record_get(&run->result, "error") && error != MONEQ_INTERRUPTED))
        run->mode = MODE_FAILED;
}

static int refuse_second_thread(void)
{
    moneq_warn_job("two threads called Initialize or Finalize at once. Call them from one.");
    return MONEQ_OUT_OF_ORDER;
}

int moneq_open(const moneq_caller *caller)
{
    if (!begin_step())
        return refuse_second_thread();
    moneq_use_hooks(caller->hooks);
    record_clear(&current.result);
    if (current.mode == MODE_FORKED)
        return end_step(MONEQ_OK);
    if (current.mode != MODE_NONE && current.mode != MODE_FAILED) {
        if (current.mode == MODE_WRAPPED && moneq_read_launcher(NULL).rank == 0)
            current.is_reporter = 1;
        report_problem(&current, 1,
                       "Initialize was called again before Finalize. The open run goes on.");
        return end_step(MONEQ_OUT_OF_ORDER);
    }
    open_session(&current, caller);
    if (current.mode == MODE_NONE)
        abandon_initialize(&current);
    return end_step(current.status);
}

static int close_wrapped(session *run)
{
    moneq_close_regions();
    if (moneq_wrapper_output() && *moneq_wrapper_output())
        record_add(&run->result, "path", moneq_wrapper_output());
    run->mode = MODE_NONE;
    record_clear(&run->process_info);
    return MONEQ_OK;
}

int moneq_close(int64_t timeout_ms)
{
    if (!begin_step())
        return refuse_second_thread();
    session *run = &current;
    int status = run->status;
    record_clear(&run->result);
    switch (run->mode) {
    case MODE_FORKED:
        return end_step(MONEQ_OK);
    case MODE_WRAPPED:
        return end_step(close_wrapped(run));
    case MODE_NONE:
        if (moneq_read_launcher(NULL).rank == 0)
            moneq_say("Finalize was called with no run open. Call Initialize first.");
        return end_step(MONEQ_OUT_OF_ORDER);
    case MODE_MPI:
        status = close_with_mpi(run);
        break;
    case MODE_STANDALONE:
        status = close_standalone(run, timeout_ms);
        break;
    case MODE_FAILED:
        break;
    }
    release_session(run, 1);
    return end_step(status);
}

void moneq_leave(int64_t timeout_ms)
{
    if (!begin_step())
        return;
    record_clear(&current.result);
    if (current.mode == MODE_MPI || current.mode == MODE_STANDALONE)
        leave_run(&current, timeout_ms);
    if (current.mode == MODE_FORKED)
        moneq_detach();
    else
        release_session(&current, 0);
    end_step(0);
}

void moneq_depart(void)
{
    announce_departure(&current);
}

int moneq_agent_request(char kind, record *reply)
{
    if (!begin_step())
        return 0;
    return end_step(agent_request(&current.agent, kind, NULL, reply));
}

/* This runs later than an exit handler would, so that a program's own can still call Finalize. */
__attribute__((destructor)) static void leave_at_exit(void)
{
    if (!__atomic_load_n(&is_busy, __ATOMIC_ACQUIRE)) {
        moneq_use_hooks(NULL);
        current.is_exiting = 1;
        moneq_leave(EXIT_TIMEOUT_MS);
    }
}
