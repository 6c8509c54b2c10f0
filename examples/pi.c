/* Pi by the midpoint rule, with its loop tagged.
 *
 *     mpicc -O2 pi.c $(moneq config --cflags --libs) -o pi
 *     mpiexec -n 2 ./pi
 */
#include <moneq.h>
#include <mpi.h>
#include <stdio.h>

#define STRIPS 400000000

int main(int argc, char **argv)
{
    int rank, size;
    double share = 0, pi = 0;
    MonEQ_Reading so_far;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    MonEQ_Initialize();

    MonEQ_StartPowerTag("integrate");
    for (int strip = rank; strip < STRIPS; strip += size) {
        double x = (strip + 0.5) / STRIPS;
        share += 4 / (1 + x * x) / STRIPS;
    }
    MonEQ_EndPowerTag("integrate");

    MPI_Reduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("pi is about %.8f\n", pi);
    if (rank == 0 && MonEQ_Read(&so_far) == MONEQ_OK)
        printf("this node has used %.1f J%s\n", so_far.energy_j,
               so_far.estimated ? " (estimated)" : "");

    MonEQ_Finalize();
    MPI_Finalize();
    return 0;
}
