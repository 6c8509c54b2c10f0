// Pi by the midpoint rule, with a region that ends with its scope.
//
//     mpicxx -O2 pi.cpp $(moneq config --cflags --libs) -o pi
//     mpiexec -n 2 ./pi
#include <moneq.h>
#include <mpi.h>

#include <cstdio>

static double integrate(int first, int stride)
{
    moneq::Tag tag("integrate");
    const int strips = 400000000;
    double share = 0;
    for (int strip = first; strip < strips; strip += stride) {
        const double x = (strip + 0.5) / strips;
        share += 4 / (1 + x * x) / strips;
    }
    return share;
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    MonEQ_Initialize();

    double share = integrate(rank, size), pi = 0;
    MPI_Reduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        std::printf("pi is about %.8f\n", pi);

    MonEQ_Finalize();
    MPI_Finalize();
}
