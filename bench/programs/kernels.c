/* Fixed work on every rank. It prints the slowest rank's seconds. bench/costs/slowdown.py runs it.
 *
 *     kernels triad       STREAM's triad, on arrays that no cache holds
 *     kernels allreduce   short steps between allreduces, so that one late rank delays all
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ELEMENTS = 1 << 24, TRIADS = 100, STEPS = 100000, TERMS = 20000 };

/* By then, a profiler has finished starting. */
static const double WARM_UP_S = 0.7;

static double *a, *b, *c;
static volatile double sink = 1;

static void triad(void)
{
    double scale = sink;
    for (int i = 0; i < ELEMENTS; i++)
        a[i] = b[i] + scale * c[i];
    sink = a[ELEMENTS / 2] / 3;
}

static void step(void)
{
    double own = sink, all;
    for (int term = 0; term < TERMS; term++)
        own += 1e-9;
    MPI_Allreduce(&own, &all, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    sink = all;
}

static double *filled(void)
{
    double *array = malloc(ELEMENTS * sizeof *array);
    if (!array)
        MPI_Abort(MPI_COMM_WORLD, 1);
    for (int i = 0; i < ELEMENTS; i++)
        array[i] = 1;
    return array;
}

static double slowest(double since_s)
{
    double own = MPI_Wtime() - since_s, most;
    MPI_Allreduce(&own, &most, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return most;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    int rank, is_triad = argc > 1 && strcmp(argv[1], "triad") == 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (is_triad)
        a = filled(), b = filled(), c = filled();
    void (*work)(void) = is_triad ? triad : step;
    for (double begun_s = MPI_Wtime(); slowest(begun_s) < WARM_UP_S;)
        work();

    double begun_s = MPI_Wtime();
    for (int turn = 0; turn < (is_triad ? TRIADS : STEPS); turn++)
        work();
    double seconds = slowest(begun_s);
    if (rank == 0)
        printf("seconds=%f\n", seconds);
    return MPI_Finalize();
}
