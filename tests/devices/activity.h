/* A pipe's planted activity: the file PIPE, and from the monotonic time in `turn` on, PIPE-after. */
#ifndef ACTIVITY_H
#define ACTIVITY_H

#include <time.h>

#include "planted.h"

static inline double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Below 0 if the GPU has no such pipe. */
static inline double mean_activity(int device, const char *pipe, double from, double to)
{
    char name[32];
    snprintf(name, sizeof name, "%s-after", pipe);
    double before = planted(device, pipe, -1), after = planted(device, name, before);
    double turn = planted(device, "turn", to);
    return turn >= to ? before
           : turn <= from ? after
                          : (before * (turn - from) + after * (to - turn)) / (to - from);
}

#endif
