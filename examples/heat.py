"""Heat spreading through a plate: a halo-exchange stencil, with its phases tagged.

mpiexec -n 4 python examples/heat.py
"""

import argparse

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import moneq

Grid = NDArray[np.float64]
comm = MPI.COMM_WORLD
HALO = 4  # Rows from each neighbour, which last for as many sweeps.


@moneq.tag("setup")
def make_strip(size: int) -> Grid:
    """This rank's rows of a plate with a hot spot, and a halo on each side."""
    first, last = (size * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    axis = np.linspace(-1, 1, size + 2 * HALO)
    radius = np.hypot(axis[first : last + 2 * HALO, np.newaxis], axis)
    strip: Grid = 100 * np.exp(-20 * radius)
    return strip


def exchange_halos(strip: Grid) -> None:
    above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    comm.Sendrecv(strip[HALO : 2 * HALO], above, recvbuf=strip[-HALO:], source=below)
    comm.Sendrecv(strip[-2 * HALO : -HALO], below, recvbuf=strip[:HALO], source=above)


def relax(old: Grid, new: Grid) -> None:
    inner = new[1:-1, 1:-1]
    np.add(old[:-2, 1:-1], old[2:, 1:-1], out=inner)
    inner += old[1:-1, :-2]
    inner += old[1:-1, 2:]
    inner *= 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=3600, help="cells along each edge")
    parser.add_argument("--steps", type=int, default=25)
    arguments = parser.parse_args()
    if arguments.size < HALO * comm.size:
        parser.error(f"--size must be at least {HALO} for each rank")

    moneq.Initialize()

    old = make_strip(arguments.size)
    new = old.copy()
    with moneq.tag("solve"):
        for _ in range(arguments.steps):
            with moneq.tag("halo exchange"):
                exchange_halos(old)
            with moneq.tag("stencil"):
                for _ in range(HALO):
                    relax(old, new)
                    old, new = new, old
    with moneq.tag("statistics"):
        hottest = comm.allreduce(old[HALO:-HALO].max(), MPI.MAX)
        change = comm.allreduce(np.abs(old - new)[HALO:-HALO].max(), MPI.MAX)
    if comm.rank == 0:
        print(f"After {arguments.steps} steps: hottest {hottest:.2f}, last change {change:.3g}")

    moneq.Finalize()


if __name__ == "__main__":
    main()
