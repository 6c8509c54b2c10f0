"""A `Team` over an MPI communicator of moneq's own. Imported only once mpi4py has been."""

import os
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate

from mpi4py import MPI

from moneq.client.team import Deserted, Team

ROUND_BYTES = 16 * 2**20
_PINGS = 8
_SPIN_S = 0.0002
_LONGEST_NAP_S = 0.002
_LONGEST_MARKER_PAUSE_S = 5.0

# MPI may still write to the buffers of a collective that was given up.
_abandoned: list[object] = []


class MpiTeam(Team):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._marker = ""
        self.rank, self.size = comm.Get_rank(), comm.Get_size()

    def split_by_node(self) -> Team:
        return MpiTeam(MPI.Intracomm(self._comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)))

    def split(self, colour: int | None) -> Team | None:
        comm = self._comm.Split(MPI.UNDEFINED if colour is None else colour, self.rank)
        return None if colour is None else MpiTeam(MPI.Intracomm(comm))

    def barrier(self) -> None:
        self._run(self._comm.Ibarrier)

    def total(self, number: int) -> int:
        return self._allreduce(number, MPI.SUM)

    def lowest(self, number: int) -> int:
        return self._allreduce(number, MPI.MIN)

    def broadcast_bytes(self, data: bytes, root: int) -> bytearray:
        size = array("q", [len(data)])
        self._run(self._comm.Ibcast, size, root)
        buffer = bytearray(data if self.rank == root else size[0])
        self._run(self._comm.Ibcast, buffer, root)
        return buffer

    def gather_in_rounds(self, data: bytes | bytearray) -> Iterator[bytearray]:
        # All ranks' bytes form one stream, and each round gathers a window of it.
        sizes = array("q", [0]) * self.size
        self._run(self._comm.Iallgather, array("q", [len(data)]), sizes)
        edges = [0, *accumulate(sizes)]
        for start in range(0, edges[-1], ROUND_BYTES):
            mine = memoryview(data)[
                max(start - edges[self.rank], 0) : max(start + ROUND_BYTES - edges[self.rank], 0)
            ]
            if self.rank:
                self._run(self._comm.Igatherv, [mine, MPI.BYTE], None, may_nap=False)
                continue
            places = [min(max(edge - start, 0), ROUND_BYTES) for edge in edges]
            counts = [places[rank + 1] - places[rank] for rank in range(self.size)]
            piece = bytearray(places[-1])
            window = [piece, (counts, places[:-1]), MPI.BYTE]
            self._run(self._comm.Igatherv, [mine, MPI.BYTE], window, may_nap=False)
            yield piece

    def clock_offset_ns(self) -> tuple[int, int]:
        # Down a binomial tree, so that the time grows with the logarithm of the nodes.
        offset = error = 0
        stride = 1
        while stride < self.size:
            if self.rank < stride and self.rank + stride < self.size:
                self._tell_time(self.rank + stride, offset, error)
            elif stride <= self.rank < 2 * stride:
                offset, error = self._ask_time(self.rank - stride)
            stride *= 2
        return offset, error

    def watch_for_departures(self, marker: str) -> None:
        self._marker = marker

    def is_usable(self) -> bool:
        return not MPI.Is_finalized()

    def free(self) -> None:
        with suppress(MPI.Exception):
            self._comm.Free()

    def _allreduce(self, number: int, operation: MPI.Op) -> int:
        result = array("q", [0])
        self._run(self._comm.Iallreduce, array("q", [number]), result, operation)
        return result[0]

    def _tell_time(self, child: int, offset: int, error: int) -> None:
        for _ in range(_PINGS):
            self._run(self._comm.Irecv, bytearray(), child, may_nap=False)
            self._comm.Send(array("q", [time.monotonic_ns() - offset, error]), child)

    def _ask_time(self, parent: int) -> tuple[int, int]:
        answer = array("q", [0, 0])
        estimates = []
        for _ in range(_PINGS):
            sent = time.monotonic_ns()
            self._comm.Send(b"", parent)
            self._run(self._comm.Irecv, answer, parent, may_nap=False)
            half_trip = (time.monotonic_ns() - sent + 1) // 2
            estimates.append((half_trip + answer[1], sent + half_trip - answer[0]))
        error, offset = min(estimates)
        return offset, error

    def _run(
        self, start: Callable[..., MPI.Request], *arguments: object, may_nap: bool = True
    ) -> None:
        """Sees a non-blocking call through, and keeps its buffers alive, as mpi4py may not.

        It naps, where MPI would spin and take the agent's core from it. Bulk data and pings
        move only while both sides keep testing, so those may not nap.
        """
        request = start(*arguments)
        begun = time.monotonic()
        next_look_s = 0.1
        try:
            while not request.Test():
                waited_s = time.monotonic() - begun
                if may_nap and waited_s > _SPIN_S:
                    time.sleep(min(waited_s / 10, _LONGEST_NAP_S))
                else:
                    os.sched_yield()
                if self._marker and waited_s > next_look_s:
                    # Ever more rarely: every waiting rank asks the shared file system.
                    next_look_s = waited_s + min(waited_s, _LONGEST_MARKER_PAUSE_S)
                    if os.path.exists(self._marker):
                        raise Deserted
        except BaseException:
            _abandoned.append((request, arguments))
            raise


class WorldTeam(MpiTeam):
    """The run's ranks, on a copy of their communicator so that no message can cross."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        super().__init__(comm.Dup())
        self._keyval = MPI.KEYVAL_INVALID

    def watch_for_departures(self, marker: str) -> None:
        super().watch_for_departures(marker)
        # MPI_Finalize waits for the other ranks, so an exit hook would come too late.
        # It deletes the attributes of COMM_SELF first.
        self._keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: self.announce_departure())
        MPI.COMM_SELF.Set_attr(self._keyval, True)

    def announce_departure(self) -> None:
        marker, self._marker = self._marker, ""
        if marker and self.size > 1:
            with suppress(OSError):
                os.makedirs(os.path.dirname(marker), exist_ok=True)
                open(marker, "a").close()

    def free(self) -> None:
        self._marker = ""
        if self._keyval != MPI.KEYVAL_INVALID:
            MPI.COMM_SELF.Delete_attr(self._keyval)
            self._keyval = MPI.Comm.Free_keyval(self._keyval)
        super().free()
