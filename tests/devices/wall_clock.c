/* Preloaded, it is a wall clock that is ahead by PLANTED_WALL_S seconds, or by the seconds that
 * PLANTED_WALL_FILE holds at the moment. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int seconds_ahead(void)
{
    char text[16] = "";
    const char *fixed = getenv("PLANTED_WALL_S"), *path = getenv("PLANTED_WALL_FILE");
    int saved_errno = errno, fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    int is_read = fd >= 0 && read(fd, text, sizeof text - 1) > 0;
    if (fd >= 0)
        close(fd);
    errno = saved_errno;
    return is_read ? atoi(text) : fixed ? atoi(fixed) : 0;
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = (int)syscall(SYS_clock_gettime, clock, now);
    if (result == 0 && clock == CLOCK_REALTIME)
        now->tv_sec += seconds_ahead();
    return result;
}
