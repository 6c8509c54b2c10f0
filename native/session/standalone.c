/* Standalone mode, for a launcher's processes without MPI. Those of a node connect to their agent
 * at a socket, and the first to hold the lock on its folder starts that agent.
 * moneq/agent/server/standalone.py is the other side. */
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

#include "session/session.h"

#define LOCK_TIMEOUT_NS (30000 * MONEQ_MS)
#define WAIT_FOR_RANKS_MS 30000
#define TRIES 4
#define SOCKET_NAME "socket"

/* Opens a folder that no other user can have made or can enter. Returns -1 if it cannot. */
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

static int is_other_users_symlink(const char *path)
{
    struct stat entry;
    return lstat(path, &entry) == 0 && S_ISLNK(entry.st_mode) && entry.st_uid &&
           entry.st_uid != geteuid();
}

/* Returns whether it got the lock. It times out, as a rank may be stopped while it holds it. */
static int lock_folder(int folder)
{
    int64_t until_ns = moneq_now_ns() + LOCK_TIMEOUT_NS;
    while (flock(folder, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK || moneq_now_ns() > until_ns || moneq_step_error)
            return 0;
        moneq_wait(-1, 0, MONEQ_MS);
    }
    return 1;
}

/* The path goes through the descriptor, since a socket's path has 107 bytes at most. */
static struct sockaddr_un address_in(int folder)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" SOCKET_NAME, folder);
    return address;
}

static int connect_in(agent_connection *agent, int folder)
{
    struct sockaddr_un address = address_in(folder);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int64_t until_ns = moneq_now_ns() + LOCK_TIMEOUT_NS;
    while (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
        if (errno != EAGAIN || moneq_now_ns() > until_ns || moneq_step_error) {
            close(fd);
            return 0;
        }
        moneq_wait(-1, 0, 5 * MONEQ_MS); /* The agent is starting, and its queue is full. */
    }
    return fd >= 0 && agent_adopt(agent, fd);
}

/* Returns whether this folder could serve, even if the agent then could not start. */
static int connect_or_start(session *run, const char *path)
{
    int folder = open_private(path), listener = -1, has_served = 0;
    if (folder >= 0 && lock_folder(folder) && !(has_served = connect_in(&run->agent, folder))) {
        struct sockaddr_un address = address_in(folder);
        unlinkat(folder, SOCKET_NAME, 0);
        listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        has_served = listener >= 0 &&
                     bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
                     listen(listener, SOMAXCONN) == 0 && connect_in(&run->agent, folder);
        if (has_served && !agent_spawn(&run->agent, &run->process_info, listener))
            agent_close(&run->agent);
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

static void remove_socket(const char *path)
{
    int folder = open_private(path);
    agent_connection living = {0};
    if (folder >= 0 && lock_folder(folder) && !connect_in(&living, folder)) {
        unlinkat(folder, SOCKET_NAME, 0);
        rmdir(path);
    }
    agent_close(&living);
    if (folder >= 0)
        close(folder);
}

/* Connects to the node's agent, or starts it. Adds the socket's folder to `request`. */
static int reach_agent(session *run, const record *job, record *request)
{
    const char *places[] = {getenv("MONEQ_SPOOL"), "/dev/shm", "/tmp"};
    RECORD(key);
    record_join(&key, job);
    record_add(&key, "host", host_name());
    record_add_number(&key, "user", geteuid());
    for (size_t place = 0; place < sizeof places / sizeof *places; place++) {
        for (int try = 0; try < TRIES && places[place] && places[place][0] == '/'; try++) {
            FORMATTED(path, "%s/moneq-socket-%016" PRIx64, places[place],
                      moneq_hash(key.bytes, key.size));
            if (is_other_users_symlink(places[place]))
                break;
            if (place == 0)
                mkdir(places[place], 0700);
            if (connect_or_start(run, path)) {
                record_add(request, "socket_folder", path);
                return run->agent.socket != 0;
            }
            if (errno != ENOENT) /* That is an agent which has just removed the folder. */
                break;
        }
    }
    snprintf(run->agent.failure, sizeof run->agent.failure,
             "the node's processes have no folder to meet in (%s). Set MONEQ_SPOOL to one",
             moneq_errno_text(errno));
    return 0;
}

/* An agent that has all its ranks hangs up on any more, which then start the next run's agent. */
static int handshake(session *run, moneq_launcher_rank own, const record *job, record *hello_reply)
{
    for (int try = 0; try < TRIES && !moneq_step_error; try++) {
        RECORD(request);
        run->agent = (agent_connection){0};
        record_join(&request, &run->process_info);
        record_join(&request, job);
        record_add_number(&request, "rank", own.rank);
        record_add_number(&request, "strict", run->is_strict);
        int is_reached = reach_agent(run, job, &request);
        record_add_number(&request, "has_started_agent", run->agent.pid != 0);
        if (is_reached && agent_request(&run->agent, ASK_HELLO, &request, hello_reply))
            return 1;
        agent_close(&run->agent);
        if (!is_reached || run->agent.pid) {
            if (record_get(&request, "socket_folder"))
                remove_socket(record_get(&request, "socket_folder"));
            break;
        }
    }
    return 0;
}

void open_standalone(session *run)
{
    RECORD(job);
    RECORD(hello_reply);
    RECORD(rank_info);
    RECORD(problems);
    moneq_launcher_rank own = moneq_read_launcher(&job);
    int has_joined = handshake(run, own, &job, &hello_reply);
    describe_rank(&rank_info, own.rank, &hello_reply);
    run->agent.extra_ms = WAIT_FOR_RANKS_MS;
    has_joined = has_joined && agent_request(&run->agent, ASK_PREPARE, &rank_info, &run->run_info);
    if (has_joined && record_get(&run->run_info, "helper_socket")) {
        start_cgroup_helper(run, &run->run_info, (int)record_number(&run->run_info, "index"),
                            &problems);
        record_clear(&run->run_info);
        has_joined = agent_request(&run->agent, ASK_CONCLUDE, &problems, &run->run_info);
        record_clear(&problems);
    }
    run->is_reporter =
        has_joined ? record_get(&run->run_info, "is_reporter") != NULL : own.local_rank == 0;
    run->is_monitor = record_get(&run->run_info, "is_monitor") != NULL;
    if (record_get(&run->run_info, "strict"))
        run->is_strict = 1;
    if (!has_joined) {
        agent_close(&run->agent);
        report_lost_agent(run, &problems);
    }
    RECORD_EACH (note, &run->run_info, "note")
        if (run->is_reporter)
            moneq_say("%s", note);
    record_copy(&problems, "problem", &run->run_info, "problem");
    if (record_get(&run->run_info, "has_no_file"))
        run->status = MONEQ_NO_FILE;

    RECORD(prepared);
    record_join(&prepared, &run->run_info);
    attach_timers(run, &prepared, (int)record_number(&prepared, "index"), &problems);
    if (share_problems(run, &problems) && record_get(&prepared, "clocks"))
        run->mode = MODE_STANDALONE;
    else
        agent_close(&run->agent); /* It is the other ranks' agent too. */
    run->is_reporter = run->is_monitor;
}

int close_standalone(session *run, int64_t timeout_ms)
{
    int64_t until_ns = moneq_now_ns() + timeout_ms * MONEQ_MS;
    RECORD(outcome);
    moneq_finish();
    leave_run(run, timeout_ms);
    record_join(&outcome, &run->result);
    int is_lost = record_get(&outcome, "is_lost") != NULL;
    int has_failed = is_lost || record_get(&outcome, "has_failed");

    if (has_failed || !record_get(&run->run_info, "quiet"))
        run->is_reporter = 0; /* Whatever had to be printed has been. */
    if (has_failed) {
        report_problem(run, 1, record_text(&outcome, "problem"));
        if (record_get(&outcome, "may_be_saved"))
            await_output(run, until_ns);
        return is_lost ? MONEQ_NO_AGENT : MONEQ_NO_FILE;
    }
    RECORD_EACH (failure, &outcome, "failure")
        report_problem(run, 1, failure);
    if (record_get(&run->run_info, "output")) {
        await_output(run, until_ns);
        record_copy(&run->result, "path", &run->run_info, "output");
    }
    return record_get(&run->result, "error") ? MONEQ_STRICT_FAILURE : MONEQ_OK;
}
