/* Printing and waiting inside somebody else's program, whatever its locale and its signals. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "api/core.h"

int moneq_step_error;
char moneq_step_error_text[64];
static const moneq_hooks *hooks;

void moneq_fail_step(int error, const char *text)
{
    if (!moneq_step_error) {
        moneq_step_error = error;
        snprintf(moneq_step_error_text, sizeof moneq_step_error_text, "%s", text);
    }
}

void moneq_use_hooks(const moneq_hooks *given)
{
    hooks = given;
}

void moneq_say_directly(const char *text)
{
    /* Standard error may be a pipe that nobody reads, and SIGPIPE would end the program. */
    sigset_t broken_pipe, before, pending;
    int saved_errno = errno;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    sigpending(&pending);
    struct iovec line[] = {{"moneq: ", 7}, {(char *)text, strlen(text)}, {"\n", 1}};
    ssize_t written;
    do
        written = writev(STDERR_FILENO, line, 3);
    while (written < 0 && errno == EINTR);
    if (written < 0 && errno == EPIPE && !sigismember(&pending, SIGPIPE))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = saved_errno;
}

void moneq_say(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length >= 0) {
        (hooks ? hooks->say : moneq_say_directly)(text);
        free(text);
    }
}

int moneq_poll(int fd, short events, int64_t ns)
{
    struct pollfd watched = {.fd = fd, .events = events};
    struct timespec timeout = {ns / (1000 * MONEQ_MS), ns % (1000 * MONEQ_MS)};
    return ppoll(&watched, 1, &timeout, NULL) > 0;
}

void moneq_wait(int fd, short events, int64_t ns)
{
    if (!moneq_step_error && (hooks ? hooks->wait : moneq_poll)(fd, events, ns) < 0)
        moneq_fail_step(MONEQ_INTERRUPTED, "it was interrupted");
}

const char *moneq_errno_text(int error)
{
    static char phrase[128];
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    snprintf(phrase, sizeof phrase, "%s", plain ? strerror_l(error, plain) : "unknown error");
    if (plain)
        freelocale(plain);
    if (phrase[0] >= 'A' && phrase[0] <= 'Z')
        phrase[0] += 'a' - 'A';
    return phrase;
}

int moneq_above_stdio(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}
