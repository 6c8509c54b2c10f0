/* Prints the most nanoseconds by which the tags' clock ever lay outside two reads of the real one. */
#include <stdio.h>
#include <stdlib.h>

#include "regions/tag_clock.h"

int main(void)
{
    tag_clock clock;
    int64_t worst_ns = 0, latest_ns = 0;
    tag_clock_reset(&clock);
    srand(1);
    for (int read = 0; read < 3000000; read++) {
        if (rand() % 20000 == 0)
            usleep((useconds_t)(rand() % 3000));
        int64_t before_ns = moneq_now_ns(), now_ns = tag_clock_now(&clock), after_ns = moneq_now_ns();
        int64_t off_ns = now_ns < before_ns ? before_ns - now_ns : now_ns - after_ns;
        worst_ns = off_ns > worst_ns ? off_ns : worst_ns;
        if (now_ns < latest_ns)
            return 1;
        latest_ns = now_ns;
    }
    return printf("%lld\n", (long long)worst_ns) < 0;
}
