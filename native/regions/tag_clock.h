/* CLOCK_MONOTONIC for tags, which never steps back.
 *
 * Two reads of it are most of a tag pair's cost. So for some microseconds after a real read, the
 * time is counted on from it with the processor's counter, which takes a third as long to read.
 * Whatever that counter does, it cannot be wrong by more than that short span.
 */
#pragma once

#include <string.h>
#include <unistd.h>

#include "regions/timers.h"

#define TAG_CLOCK_SPAN_TICKS 32768   /* 8 to 20 µs */
#define TAG_CLOCK_PROMPT_TICKS 1024  /* A read that took longer was interrupted. */
#define TAG_CLOCK_RATE_TICKS 4000000 /* The rate is measured over at least this many. */

typedef struct {
    uint64_t ticks;
    int64_t ns;
} tag_clock_reading;

typedef struct {
    int has_counter;
    uint64_t span_ticks; /* 0 while there is nothing to count on from */
    uint64_t rate;       /* ns per tick, times 2^32 */
    tag_clock_reading read, rate_from;
    int64_t latest_ns;
} tag_clock;

#ifdef __x86_64__
#define tag_ticks __builtin_ia32_rdtsc
#else
#define tag_ticks() UINT64_C(0)
#endif

/* The kernel keeps time by the counter only where it runs evenly, and alike on all cores. */
static inline void tag_clock_reset(tag_clock *clock)
{
    char source[8] = "";
    int fd = open("/sys/devices/system/clocksource/clocksource0/current_clocksource",
                  O_RDONLY | O_CLOEXEC);
    int is_read = fd >= 0 && read(fd, source, sizeof source - 1) > 0;
    if (fd >= 0)
        close(fd);
    *clock = (tag_clock){.has_counter = is_read && !strcmp(source, "tsc\n") && tag_ticks()};
}

static __attribute__((noinline)) int64_t tag_clock_read(tag_clock *clock, uint64_t before)
{
    int64_t ns = moneq_now_ns();
    uint64_t took = tag_ticks() - before;
    clock->span_ticks = 0;
    if (took > TAG_CLOCK_PROMPT_TICKS)
        return ns;
    clock->read = (tag_clock_reading){before + took / 2, ns};
    uint64_t ticks = clock->read.ticks - clock->rate_from.ticks;
    if (ticks >= TAG_CLOCK_RATE_TICKS) {
        double ns_per_tick = (double)(ns - clock->rate_from.ns) / (double)ticks;
        int is_plausible = clock->rate_from.ticks && ns_per_tick > 0.1 && ns_per_tick < 2;
        clock->rate = is_plausible ? (uint64_t)(ns_per_tick * 0x1p32) : 0;
        clock->rate_from = clock->read;
    }
    clock->span_ticks = clock->rate ? TAG_CLOCK_SPAN_TICKS : 0;
    return ns;
}

/* Returns the time. Only one thread at a time may call it. */
static inline int64_t tag_clock_now(tag_clock *clock)
{
    int64_t ns;
    if (clock->has_counter) {
        uint64_t ticks = tag_ticks(), since = ticks - clock->read.ticks;
        ns = since < clock->span_ticks ? clock->read.ns + (int64_t)(since * clock->rate >> 32)
                                       : tag_clock_read(clock, ticks);
    } else {
        ns = moneq_now_ns();
    }
    return clock->latest_ns = ns > clock->latest_ns ? ns : clock->latest_ns;
}
