/* The way without MPI. A node's processes meet their agent at a socket, the door, and the first
 * to hold the lock on its folder starts that agent. moneq/agent/server/standalone.py is the other side.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "regions/timers.h"
#include "session/session.h"

#define LOCK_PATIENCE_NS (30000 * MONEQ_MS)
#define MUSTER_PATIENCE_MS 30000
#define TRIES 4

/* Opens a folder that no other user can have planted or can enter. Returns -1 if it cannot. */
static int open_private(const char *path)
{
    struct stat folder;
    mkdir(path, 0700);
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd >= 0 && (fstat(fd, &folder) || folder.st_uid != geteuid() || folder.st_mode & 077)) {
        close(fd);
        errno = EACCES;
        return -1;
    }
    return fd;
}

static int is_strangers_link(const char *path)
{
    struct stat entry;
    return lstat(path, &entry) == 0 && S_ISLNK(entry.st_mode) && entry.st_uid &&
           entry.st_uid != geteuid();
}

/* Returns whether it is held. A rank that is stopped with the lock must not stop the others. */
static int lock(int folder)
{
    int64_t until_ns = moneq_now_ns() + LOCK_PATIENCE_NS;
    while (flock(folder, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK || moneq_now_ns() > until_ns || moneq_trouble)
            return 0;
        moneq_wait(-1, 0, MONEQ_MS);
    }
    return 1;
}

static int call(agent_link *agent, const struct sockaddr_un *door)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int64_t until_ns = moneq_now_ns() + LOCK_PATIENCE_NS;
    while (fd >= 0 && connect(fd, (const struct sockaddr *)door, sizeof *door) != 0) {
        if (errno != EAGAIN || moneq_now_ns() > until_ns || moneq_trouble) {
            close(fd);
            return 0;
        }
        moneq_wait(-1, 0, 5 * MONEQ_MS); /* The agent is starting, and its queue is full. */
    }
    return fd >= 0 && link_adopt(agent, fd);
}

/* Returns whether this folder could serve, even if the agent then could not start. */
static int call_or_start(session *run, const char *path)
{
    int folder = open_private(path), listener = -1, has_served = 0;
    struct sockaddr_un door = {.sun_family = AF_UNIX};
    /* Through the descriptor, since a socket's path has 107 bytes at most. */
    snprintf(door.sun_path, sizeof door.sun_path, "/proc/self/fd/%d/door", folder);
    if (folder >= 0 && lock(folder) && !(has_served = call(&run->agent, &door))) {
        unlinkat(folder, "door", 0);
        listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        has_served = listener >= 0 && bind(listener, (struct sockaddr *)&door, sizeof door) == 0 &&
                     listen(listener, SOMAXCONN) == 0 && call(&run->agent, &door);
        if (has_served && !link_spawn(&run->agent, &run->facts, listener))
            link_close(&run->agent);
    }
    int error = errno;
    if (listener >= 0)
        close(listener);
    if (folder >= 0) {
        flock(folder, LOCK_UN); /* The agent has a copy of the descriptor until it has started. */
        close(folder);
    }
    errno = error;
    return has_served;
}

static void remove_door(const char *path)
{
    int folder = open_private(path);
    struct sockaddr_un door = {.sun_family = AF_UNIX};
    agent_link living = {0};
    snprintf(door.sun_path, sizeof door.sun_path, "/proc/self/fd/%d/door", folder);
    if (folder >= 0 && lock(folder) && !call(&living, &door)) {
        unlinkat(folder, "door", 0);
        rmdir(path);
    }
    link_close(&living);
    if (folder >= 0)
        close(folder);
}

/* Leaves the `door` that it used in `request`. */
static int reach_agent(session *run, const record *job, record *request)
{
    const char *places[] = {getenv("MONEQ_SPOOL"), "/dev/shm", "/tmp"};
    RECORD(key);
    record_join(&key, job);
    record_add(&key, "host", host_name());
    record_add_number(&key, "user", geteuid());
    for (size_t place = 0; place < sizeof places / sizeof *places; place++) {
        for (int try = 0; try < TRIES && places[place] && places[place][0] == '/'; try++) {
            RECORD(door);
            record_format(&door, "door", "%s/moneq-door-%016" PRIx64, places[place],
                          moneq_hash(key.bytes, key.size));
            if (is_strangers_link(places[place]))
                break;
            if (place == 0)
                mkdir(places[place], 0700);
            if (call_or_start(run, record_text(&door, "door"))) {
                record_join(request, &door);
                return run->agent.socket != 0;
            }
            if (errno != ENOENT) /* That is an agent which has just removed the folder. */
                break;
        }
    }
    snprintf(run->agent.failure, sizeof run->agent.failure,
             "the node's processes have no folder to meet in (%s). Set MONEQ_SPOOL to one",
             moneq_cause(errno));
    return 0;
}

/* An agent that has all its ranks hangs up on callers, who then start the next run's agent. */
static int greet(session *run, moneq_place place, const record *job, record *greeting)
{
    for (int try = 0; try < TRIES && !moneq_trouble; try++) {
        RECORD(request);
        run->agent = (agent_link){0};
        record_join(&request, &run->facts);
        record_join(&request, job);
        record_add_number(&request, "rank", place.rank);
        record_add_number(&request, "strict", run->is_strict);
        int is_reached = reach_agent(run, job, &request);
        record_add_number(&request, "has_started_agent", run->agent.pid != 0);
        if (is_reached && link_ask(&run->agent, ASK_HELLO, &request, greeting))
            return 1;
        link_close(&run->agent);
        if (!is_reached || run->agent.pid) {
            if (record_get(&request, "door"))
                remove_door(record_get(&request, "door"));
            break;
        }
    }
    return 0;
}

void open_hosted(session *run)
{
    RECORD(job);
    RECORD(greeting);
    RECORD(member);
    RECORD(problems);
    moneq_place place = moneq_launcher_place(&job);
    int is_in = greet(run, place, &job, &greeting);
    describe_member(&member, place.rank, &greeting);
    run->agent.extra_ms = MUSTER_PATIENCE_MS;
    is_in = is_in && link_ask(&run->agent, ASK_PREPARE, &member, &run->run);
    if (is_in && record_get(&run->run, "meeting")) {
        assist(run, &run->run, (int)record_number(&run->run, "index"), &problems);
        record_clear(&run->run);
        is_in = link_ask(&run->agent, ASK_CONCLUDE, &problems, &run->run);
        record_clear(&problems);
    }
    run->is_speaker = is_in ? record_get(&run->run, "speaks") != NULL : place.local_rank == 0;
    run->is_monitor = record_get(&run->run, "is_monitor") != NULL;
    run->is_strict |= record_get(&run->run, "strict") != NULL;
    if (!is_in) {
        link_close(&run->agent);
        lose_agent(run, &problems);
    }
    RECORD_EACH (note, &run->run, "note")
        if (run->is_speaker)
            moneq_say("%s", note);
    record_copy(&problems, "problem", &run->run, "problem");
    if (record_get(&run->run, "has_no_file"))
        run->status = MONEQ_NO_FILE;

    RECORD(prepared);
    record_join(&prepared, &run->run);
    attach(run, &prepared, (int)record_number(&prepared, "index"), &problems);
    if (settle(run, &problems) && record_get(&prepared, "clocks"))
        run->way = HOSTED;
    else
        link_close(&run->agent); /* It is the other ranks' agent too. */
    run->is_speaker = run->is_monitor;
}

int close_hosted(session *run, int64_t patience_ms)
{
    int64_t until_ns = moneq_now_ns() + patience_ms * MONEQ_MS;
    RECORD(outcome);
    moneq_finish();
    leave(run, patience_ms);
    record_join(&outcome, &run->result);
    int is_lost = record_get(&outcome, "is_lost") != NULL;
    int has_failed = is_lost || record_get(&outcome, "has_failed");

    /* Whatever had to be printed has been. */
    run->is_speaker &= record_get(&run->run, "quiet") != NULL && !has_failed;
    if (has_failed) {
        refuse(run, 1, record_text(&outcome, "problem"));
        if (record_get(&outcome, "may_be_saved"))
            await_output(run, until_ns);
        return is_lost ? MONEQ_NO_AGENT : MONEQ_NO_FILE;
    }
    RECORD_EACH (failure, &outcome, "failure")
        refuse(run, 1, failure);
    if (record_get(&run->run, "output")) {
        await_output(run, until_ns);
        record_copy(&run->result, "path", &run->run, "output");
    }
    return record_get(&run->result, "error") ? MONEQ_STRICT_FAILURE : MONEQ_OK;
}
