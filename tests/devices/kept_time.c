/* The real tags, on a clock that a test sets. Each copy of this library is one rank. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <time.h>

int64_t planted_ns;

#define clock_gettime(clock, now)                                                                  \
    (*(now) = (struct timespec){planted_ns / 1000000000, planted_ns % 1000000000})
#define __builtin_ia32_rdtsc() UINT64_C(0)

#include "regions/attach.c"
#include "regions/call_log.c"
#include "regions/names.c"
#include "regions/paths.c"
#include "regions/tags.c"
#include "regions/threads.c"

/* As if it had made so many calls, which would take minutes. */
void plant_calls(uint64_t calls)
{
    moneq_tags.slot->stops += 2 * calls;
}

void moneq_say_directly(const char *text)
{
    fprintf(stderr, "%s\n", text);
}
