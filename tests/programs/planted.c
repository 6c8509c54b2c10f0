#define _POSIX_C_SOURCE 200809L
#include "planted.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include <moneq.h>

static double energy_j(void)
{
    MonEQ_Reading reading;
    MonEQ_Read(&reading);
    return reading.energy_j;
}

static void add_and_await(long long microjoules)
{
    char path[4096], text[33] = "";
    struct timespec pause = {0, 2000000};
    double before_j = energy_j();
    snprintf(path, sizeof path, "%s/sys/class/powercap/intel-rapl:0/energy_uj",
             getenv("MONEQ_SYSROOT"));
    int fd = open(path, O_RDWR);
    if (pread(fd, text, 32, 0) <= 0)
        abort();
    snprintf(text, sizeof text, "%-31lld\n", atoll(text) + microjoules);
    if (pwrite(fd, text, 32, 0) != 32 || close(fd))
        abort();
    for (int pauses = 0; energy_j() < before_j + 0.9e-6 * (double)microjoules; pauses++) {
        if (pauses > 10000)
            abort();
        nanosleep(&pause, NULL);
    }
}

/* Between two samples that both lie inside the open regions. */
void planted_burn(int joules)
{
    add_and_await(1);
    add_and_await(joules * 1000000LL);
}
