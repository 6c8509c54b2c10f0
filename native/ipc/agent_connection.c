#define _GNU_SOURCE
#include "ipc/agent_connection.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "regions/timers.h"

/* A cold shared file system can make Python's own start this slow. */
#define TIMEOUT_MS 30000
#define SLOWEST_DISK_BYTES_PER_MS 5000
#define HEAD_BYTES 9
#define FAILURE 'f'
#define LOG_BYTES 65536
#define FAIL(link, ...) (snprintf((link)->failure, sizeof(link)->failure, __VA_ARGS__), 0)

/* -I ignores PYTHONHOME, -S the start-up hooks of whatever else is installed, and -X utf8 the
 * locale. The standard library stays in front of the given path. Imports make little garbage, so
 * the agent looks for it less often than Python would. */
static char *const boot[] = {
    "-I", "-S", "-Xutf8", "-c",
    ("import gc, sys; gc.set_threshold(100_000); sys.path += sys.argv[1:]; "
     "import moneq.agent.main as m; m.main()"),
};
enum { BOOT_WORDS = sizeof boot / sizeof *boot };

static int is_still_ours(const agent_link *link)
{
    struct stat file;
    return fstat(link->socket, &file) == 0 && S_ISSOCK(file.st_mode) && file.st_ino == link->inode;
}

void link_close(agent_link *link)
{
    if (!link->socket || is_still_ours(link)) {
        if (link->socket)
            close(link->socket);
        if (link->log)
            close(link->log);
    }
    link->socket = link->log = 0;
}

int link_adopt(agent_link *link, int socket)
{
    struct stat file;
    socket = moneq_above_stdio(socket);
    if (socket < 0 || fstat(socket, &file) != 0)
        return FAIL(link, "cannot reach the agent (%s)", moneq_cause(errno));
    link->socket = socket;
    link->inode = file.st_ino;
    return 1;
}

int link_spawn(agent_link *link, const record *facts, int control)
{
    const char *python = record_get(facts, "python");
    if (!python)
        return FAIL(link, "cannot start the agent, as libmoneq is not beside the Python that it "
                          "was installed with. Install moneq again, or put `moneq` on PATH");
    size_t count = 1 + BOOT_WORDS;
    RECORD_EACH (entry, facts, "path")
        count++;
    /* The log is non-blocking, so that an agent with much to say is not held up. */
    int log[2], error = ENOMEM;
    char **argv = calloc(count + 1, sizeof *argv);
    if (argv && (error = pipe2(log, O_CLOEXEC | O_NONBLOCK) ? errno : 0) == 0) {
        argv[0] = (char *)python;
        memcpy(argv + 1, boot, sizeof boot);
        count = 1 + BOOT_WORDS;
        RECORD_EACH (entry, facts, "path")
            argv[count++] = (char *)entry;
        error = moneq_spawn(argv, control, log[1], &link->pid);
        close(log[1]);
        if (error)
            close(log[0]);
        else if ((link->log = moneq_above_stdio(log[0])) < 0)
            link->log = 0;
    }
    free(argv);
    return !error || FAIL(link, "cannot start the agent with %s (%s)", python, moneq_cause(error));
}

int link_start(agent_link *link, const record *facts)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return FAIL(link, "cannot start the agent (%s)", moneq_cause(errno));
    int has_started = link_adopt(link, ends[0]) && link_spawn(link, facts, ends[1]);
    close(ends[1]);
    if (!has_started)
        link_close(link);
    return has_started;
}

static ssize_t receive_some(agent_link *link, char *bytes, size_t size)
{
    union {
        struct cmsghdr head;
        char room[CMSG_SPACE(sizeof(int))];
    } extra;
    struct iovec piece = {bytes, size};
    struct msghdr message = {
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = &extra, .msg_controllen = sizeof extra};
    ssize_t count = recvmsg(link->socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (count > 0 && CMSG_FIRSTHDR(&message) && extra.head.cmsg_type == SCM_RIGHTS) {
        int fd;
        memcpy(&fd, CMSG_DATA(&extra.head), sizeof fd);
        link->file = moneq_above_stdio(fd);
    }
    return count;
}

/* Returns 0, ETIMEDOUT, EINTR for trouble, or another errno if the agent has gone. */
static int transfer(agent_link *link, short direction, char *bytes, size_t size, int64_t until_ns)
{
    while (size) {
        ssize_t count = direction == POLLIN
                            ? receive_some(link, bytes, size)
                            : send(link->socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count > 0) {
            bytes += count;
            size -= (size_t)count;
            continue;
        }
        if (count == 0 || (errno != EAGAIN && errno != EINTR))
            return EPIPE;
        int64_t left_ns = until_ns - moneq_now_ns();
        if (left_ns <= 0)
            return ETIMEDOUT;
        moneq_wait(link->socket, direction, left_ns);
        if (moneq_trouble)
            return EINTR;
    }
    return 0;
}

static void record_death(agent_link *link)
{
    RECORD(log);
    char *text = link->log ? record_extend(&log, LOG_BYTES) : NULL;
    ssize_t size = text ? read(link->log, text, LOG_BYTES) : 0;
    while (size > 0 && (unsigned char)text[size - 1] <= ' ')
        size--;
    const char *last_words = "it was killed";
    if (size > 0) {
        text[size] = '\0';
        last_words = strrchr(text, '\n') ? strrchr(text, '\n') + 1 : text;
    }
    (void)FAIL(link, "the agent ended early (%.900s)", last_words);
}

static int exchange(agent_link *link, char *kind, const record *request, record *body,
                    int64_t until_ns)
{
    char head[HEAD_BYTES] = {*kind};
    uint64_t size = htole64(request->size);
    memcpy(head + 1, &size, sizeof size);
    int error = transfer(link, POLLOUT, head, sizeof head, until_ns);
    error = error ? error : transfer(link, POLLOUT, request->bytes, request->size, until_ns);
    error = error ? error : transfer(link, POLLIN, head, sizeof head, until_ns);
    if (error)
        return error;
    *kind = head[0];
    memcpy(&size, head + 1, sizeof size);
    char *bytes = record_extend(body, le64toh(size));
    return bytes ? transfer(link, POLLIN, bytes, body->size, until_ns) : EINTR;
}

int link_ask(agent_link *link, char kind, const record *request, record *reply)
{
    RECORD(body);
    RECORD(nothing);
    if (!link->socket && link->failure[0])
        return 0;
    if (!link->socket || moneq_trouble)
        return FAIL(link, "the agent is not running");
    if (!is_still_ours(link)) {
        link_close(link);
        return FAIL(link, "the program closed moneq's link to its agent");
    }
    request = request ? request : &nothing;
    link->sent_bytes += (int64_t)request->size;
    int64_t timeout_ms = TIMEOUT_MS + link->extra_ms + link->sent_bytes / SLOWEST_DISK_BYTES_PER_MS;
    int error = exchange(link, &kind, request, &body, moneq_now_ns() + timeout_ms * MONEQ_MS);
    if (!error) {
        if (kind == FAILURE)
            return FAIL(link, "%s", body.bytes);
        if (reply)
            record_join(reply, &body);
        return 1;
    }
    if (error == ETIMEDOUT && link->pid > 0)
        kill(link->pid, SIGKILL);
    if (error == ETIMEDOUT)
        (void)FAIL(link, "the agent did not answer in %d s", (int)(timeout_ms / 1000));
    else
        record_death(link);
    link_close(link);
    return 0;
}

void link_dismiss(agent_link *link)
{
    char byte;
    if (link->socket && link_ask(link, ASK_DISCARD, NULL, NULL))
        transfer(link, POLLIN, &byte, 1, moneq_now_ns() + TIMEOUT_MS * MONEQ_MS);
    link_close(link);
}
