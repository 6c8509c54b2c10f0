/* Preloaded, it is a wall clock that is PLANTED_WALL_S seconds ahead. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = (int)syscall(SYS_clock_gettime, clock, now);
    if (result == 0 && clock == CLOCK_REALTIME && getenv("PLANTED_WALL_S"))
        now->tv_sec += atoi(getenv("PLANTED_WALL_S"));
    return result;
}
