"""As kernels.c, but with the matrix products of numpy's BLAS. Run by slowdown.py."""

import time

import numpy as np
from mpi4py import MPI

ORDER, PRODUCTS = 1024, 80
WARM_UP_S = 0.7  # The agent loads its libraries meanwhile.


def main() -> None:
    comm, matrix = MPI.COMM_WORLD, np.random.default_rng(0).random((ORDER, ORDER))
    product, begun_s = np.empty_like(matrix), time.monotonic()
    while time.monotonic() - begun_s < WARM_UP_S:
        np.matmul(matrix, matrix, product)
    comm.Barrier()
    begun_s = time.monotonic()
    for _ in range(PRODUCTS):
        np.matmul(matrix, matrix, product)
    if times := comm.gather(time.monotonic() - begun_s):
        print(f"seconds={max(times)}")


if __name__ == "__main__":
    main()
