/* A rank that tags in a hot loop. Several benchmarks run it.
 *
 *     native_rank tags      prints the CPU seconds of a tag pair, and of two clock reads
 *     native_rank memory    prints the most bytes that any rank had resident
 *     native_rank finalize  prints the seconds of Finalize, and of a barrier
 *     native_rank life S    sleeps for S seconds, and prints the seconds of Initialize and Finalize
 */
#include <moneq.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { PAIRS = 2000000, REGIONS = 50, FULL_LOG = 20000 };

static double cpu_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int time_tags(void)
{
    struct timespec now;
    int failed = MonEQ_Initialize();
    usleep(500000); /* The agent loads h5py meanwhile. */
    double begun_s = cpu_s();
    for (int pair = 0; pair < PAIRS; pair++)
        failed |= MonEQ_StartPowerTag("solve") | MonEQ_EndPowerTag("solve");
    double between_s = cpu_s();
    for (int read = 0; read < 2 * PAIRS; read++)
        clock_gettime(CLOCK_MONOTONIC, &now);
    printf("%g %g\n", (between_s - begun_s) / PAIRS, (cpu_s() - between_s) / PAIRS);
    return failed | MonEQ_Finalize();
}

/* The log of calls fills up, so the node's bundle takes several rounds to gather. */
static int use_memory(void)
{
    char name[32];
    int failed = MonEQ_Initialize();
    for (int call = 0; call < FULL_LOG; call++) {
        snprintf(name, sizeof name, "region %d", call % REGIONS);
        failed |= MonEQ_StartPowerTag(name) | MonEQ_EndPowerTag(name);
    }
    usleep(500000);
    return failed | MonEQ_Finalize();
}

static long peak_bytes(void)
{
    char line[256];
    long kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status) && sscanf(line, "VmHWM: %ld", &kibibytes) != 1)
        continue;
    fclose(status);
    return 1024 * kibibytes;
}

#ifndef MONEQ_SERIAL
static int time_finalize(int rank)
{
    int failed = MonEQ_Initialize() | MonEQ_StartPowerTag("solve");
    sleep(2); /* The writer's agent loads h5py meanwhile. */
    failed |= MonEQ_EndPowerTag("solve");
    MPI_Barrier(MPI_COMM_WORLD);
    double begun_s = MPI_Wtime();
    MPI_Barrier(MPI_COMM_WORLD);
    double between_s = MPI_Wtime();
    failed |= MonEQ_Finalize();
    if (rank == 0)
        printf("%g %g\n", MPI_Wtime() - between_s, between_s - begun_s);
    return MPI_Finalize() || failed;
}

static int time_life(int rank, double run_s)
{
    double own_s[2], most_s[2];
    MPI_Barrier(MPI_COMM_WORLD);
    double begun_s = MPI_Wtime();
    int failed = MonEQ_Initialize() | MonEQ_StartPowerTag("solve");
    own_s[0] = MPI_Wtime() - begun_s;
    if (rank == 0 && puts("begun") >= 0)
        fflush(stdout);
    sleep((unsigned)run_s);
    usleep((useconds_t)(1e6 * (run_s - (unsigned)run_s)));
    MPI_Barrier(MPI_COMM_WORLD);
    begun_s = MPI_Wtime();
    failed |= MonEQ_EndPowerTag("solve") | MonEQ_Finalize();
    own_s[1] = MPI_Wtime() - begun_s;
    MPI_Reduce(own_s, most_s, 2, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%g %g\n", most_s[0], most_s[1]);
    return MPI_Finalize() || failed;
}
#endif

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "tags") == 0)
        return time_tags() != 0;
    int rank = 0;
    long bytes = 0, most = 0;
#ifndef MONEQ_SERIAL
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc > 1 && strcmp(argv[1], "finalize") == 0)
        return time_finalize(rank);
    if (argc > 2 && strcmp(argv[1], "life") == 0)
        return time_life(rank, atof(argv[2]));
    /* As any real program does. MPI connects the ranks, and pages in its collectives. */
    MPI_Allreduce(&bytes, &most, 1, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
#endif
    int failed = use_memory();
    most = bytes = peak_bytes();
#ifndef MONEQ_SERIAL
    MPI_Allreduce(&bytes, &most, 1, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
    MPI_Finalize();
#endif
    if (rank == 0)
        printf("%ld\n", most);
    return failed != 0;
}
