/* One of many processes that wake at every tick. bench/costs/crowd.py runs it.
 *
 *     crowd_rank PERIOD_NS FIRST [rank]
 *
 * As a rank it has 50 regions, and calls 5 of them in each tick, starting from FIRST.
 * It prints a line when it is ready, and ends when its input does.
 */
#include <moneq.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { REGIONS = 50, CHANGING = 5, SCATTER = 11, NS_PER_S = 1000000000 };

static char names[REGIONS][16];

static int call(long long region)
{
    return MonEQ_StartPowerTag(names[region % REGIONS]) | MonEQ_EndPowerTag(names[region % REGIONS]);
}

static long long await_tick(long long period_ns)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long long tick = (now.tv_sec * (long long)NS_PER_S + now.tv_nsec) / period_ns + 1;
    struct timespec next = {tick * period_ns / NS_PER_S, tick * period_ns % NS_PER_S};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL);
    return tick;
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    long long period_ns = atoll(argv[1]), first = atoll(argv[2]);
    int is_rank = argc > 3, failed = is_rank && MonEQ_Initialize();
    for (int region = 0; is_rank && region < REGIONS; region++) {
        snprintf(names[region], sizeof names[region], "region %d", region);
        failed |= call(region);
    }
    puts("ready");
    fflush(stdout);
    for (struct pollfd input = {.events = POLLIN}; poll(&input, 1, 0) == 0;) {
        long long tick = await_tick(period_ns);
        for (int region = 0; is_rank && region < CHANGING; region++)
            failed |= call((first + tick * CHANGING + region) * SCATTER);
    }
    return failed || (is_rank && MonEQ_Finalize());
}
