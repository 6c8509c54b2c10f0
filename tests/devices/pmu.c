/* A stub of a processor's counters, as a preloaded library.
 *
 * A hardware event is really the thread's CPU clock, times the events per nanosecond in the planted
 * file event-TYPE-CONFIG. It has a counter for only the planted `share` of its time.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "planted.h"

enum { FILES = 4096 };
static struct {
    double rate, share;
} events[FILES];

long syscall(long number, ...)
{
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall"), words[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++)
        words[i] = va_arg(list, long);
    va_end(list);
    struct perf_event_attr event = {.type = PERF_TYPE_SOFTWARE};
    if (number == SYS_perf_event_open)
        memcpy(&event, (void *)words[0], PERF_ATTR_SIZE_VER0);
    if (event.type == PERF_TYPE_SOFTWARE) {
        long result = real(number, words[0], words[1], words[2], words[3], words[4], words[5]);
        if (number == SYS_perf_event_open && result >= 0)
            events[result % FILES].rate = 0;
        return result;
    }

    char name[64];
    snprintf(name, sizeof name, "event-%u-%llx", event.type, event.config);
    double rate = planted(0, name, 0), share = planted(0, "share", 1);
    errno = rate ? EACCES : ENOENT;
    if (!rate || !event.exclude_kernel) /* As for a user, with the usual perf_event_paranoid. */
        return -1;
    event.type = PERF_TYPE_SOFTWARE;
    event.config = PERF_COUNT_SW_TASK_CLOCK;
    long fd = real(number, &event, words[1], words[2], words[3], words[4]);
    if (fd >= 0) {
        events[fd % FILES].rate = rate;
        events[fd % FILES].share = share;
    }
    return fd;
}

ssize_t read(int fd, void *buffer, size_t size)
{
    ssize_t length = syscall(SYS_read, fd, buffer, size);
    uint64_t id, *counts = buffer; /* Events, nanoseconds enabled, nanoseconds running */
    if (length == 3 * sizeof *counts && events[fd % FILES].rate &&
        ioctl(fd, PERF_EVENT_IOC_ID, &id) == 0) {
        counts[0] *= events[fd % FILES].rate * events[fd % FILES].share;
        counts[2] *= events[fd % FILES].share;
    }
    return length;
}
