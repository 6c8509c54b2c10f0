"""Prints the seconds that moneq adds to a program, import included. Run by life_cycle.py.

life_cycle_rank.py SECONDS [mpi]
"""

import sys
import time


def main() -> None:
    comm = None
    if "mpi" in sys.argv:
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        comm.Barrier()

    begun = time.perf_counter()
    import moneq

    moneq.Initialize()
    added_s = time.perf_counter() - begun
    time.sleep(float(sys.argv[1]))
    begun = time.perf_counter()
    moneq.Finalize()
    added_s += time.perf_counter() - begun

    if comm is None:
        print(added_s)
    elif times := comm.gather(added_s):
        print(max(times))


if __name__ == "__main__":
    main()
