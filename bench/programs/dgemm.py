"""As kernels.c, but with the matrix products of numpy's BLAS. Run by slowdown.py."""

import time

import numpy as np
from mpi4py import MPI
from support.machine import SETTLE_S

ORDER, PRODUCTS = 1024, 80


def main() -> None:
    comm, matrix = MPI.COMM_WORLD, np.random.default_rng(0).random((ORDER, ORDER))
    product, begun_s = np.empty_like(matrix), time.monotonic()
    while time.monotonic() - begun_s < SETTLE_S:
        np.matmul(matrix, matrix, product)
    comm.Barrier()
    begun_s = time.monotonic()
    for _ in range(PRODUCTS):
        np.matmul(matrix, matrix, product)
    if times := comm.gather(time.monotonic() - begun_s):
        print(f"seconds={max(times)}")


if __name__ == "__main__":
    main()
