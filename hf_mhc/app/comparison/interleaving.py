"""Interleaved timing: processes work one at a time, so that a drift in the machine's speed affects all alike."""

import threading
import time
from multiprocessing.synchronize import Barrier
from typing import ClassVar, NamedTuple

SPIN_SECONDS = 0.015  # OpenMP's idle threads keep spinning for a while, and would slow the next process.


class Shared:
    """The holder of the workers' barrier, which a process must get at its launch, since it cannot be sent later."""

    barrier: ClassVar[Barrier]


class Turn(NamedTuple):
    """One process's position in the rotation. Each time that all have met at the barrier, the next one works."""

    position: int

    def begin(self) -> None:
        """Wait for this process's first turn."""
        self._wait(self.position + 1)

    def pass_on(self) -> bool:
        """Wait until every other process has had a turn. Return False if one of them has ended."""
        time.sleep(SPIN_SECONDS)
        return self._wait(Shared.barrier.parties)

    def end(self) -> None:
        Shared.barrier.abort()

    def _wait(self, meetings: int) -> bool:
        try:
            for _ in range(meetings):
                Shared.barrier.wait()
        except threading.BrokenBarrierError:
            return False
        return True
