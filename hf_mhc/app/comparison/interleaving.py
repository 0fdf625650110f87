"""Several processes, of which only one works at a time. A drift in the machine's speed then falls on all alike."""

import threading
import time
from multiprocessing.synchronize import Barrier
from typing import ClassVar, NamedTuple

SPIN_SECONDS = 0.015  # OpenMP's other threads spin on for a while, and would hinder the next process.


class Shared:
    """A process gets the barrier as it starts, since one cannot be sent later."""

    barrier: ClassVar[Barrier]


class Turn(NamedTuple):
    """One process's place in the round. Each time that all have met at the barrier, the next place works."""

    place: int

    def begin(self) -> None:
        self._wait(self.place + 1)

    def pass_on(self) -> bool:
        """Returns when all others have worked once. False if one of them has ended."""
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
