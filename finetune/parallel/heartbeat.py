"""Telling a rank that is lost from one that is only busy.

Each rank watches the next, which has two signs of life. A Python thread counts beats in the store, and stalls while a
C call holds the GIL. A C++ thread answers knocks on a port, which a firewall may close. Either sign is enough.
"""

import os
import socket
import time

import torch.distributed as dist

SECONDS_OF_SILENCE = 300  # under the collectives' timeouts, whose error names no cause
_SECONDS_TO_ANSWER = 1
_SECONDS_FOR_A_ROUND = 5
_LONGEST_LOOK = 2


class Silence:
    """The time without a sign of life. Time in which this process could not listen, as when suspended, is left out."""

    def __init__(self) -> None:
        self._seconds, self._looked = 0.0, time.monotonic()

    def end(self) -> None:
        self._seconds = 0.0

    def seconds(self) -> float:
        before, self._looked = self._looked, time.monotonic()
        self._seconds += min(self._looked - before, _LONGEST_LOOK)
        return self._seconds


class Heartbeat:
    """All ranks make one together."""

    _beats: int

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        # Nothing is stored in it: it is the one server at hand that runs without the GIL.
        self._door = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        store.add(f"beats/{self._rank}", 1)
        store.set(f"door/{self._rank}", f"{self._door.port} {socket.gethostname()}")
        self._doors = [each.decode().split(" ", 1) for each in store.multi_get(self._keys("door"))]
        self._watch_next(self._rank)

    def host(self, rank: int) -> str:
        return self._doors[rank][1]

    def name(self, rank: int) -> str:
        return f"Rank {rank} on the host {self.host(rank)}"

    def beat(self) -> str | None:
        """Show that this rank lives, and say what became of the watched one if it is lost."""
        self._store.add(f"beats/{self._rank}", 1)
        has_ended = False
        try:
            self._knock()
            self._has_answered = True
            self._silence.end()
        except OSError as error:
            # A firewall refuses from the start.
            has_ended = self._has_answered and isinstance(error, ConnectionRefusedError)
        if (beats := self._store.add(f"beats/{self._watched}", 0)) != self._beats:
            self._beats, has_ended = beats, False
            self._silence.end()
        if self._store.check([f"left/{self._watched}"]):
            self._watch_next(self._watched)
        elif has_ended:
            return f"{self.name(self._watched)} was killed or has crashed. That host's log may say why"
        elif self._silence.seconds() > SECONDS_OF_SILENCE:
            return f"{self.name(self._watched)} {has_been_silent()}"
        return None

    def wait_for_round(self, store: dist.Store) -> None:
        """Give each rank the time to look at the next. `store` is the calling thread's connection."""
        deadline, keys = time.monotonic() + _SECONDS_FOR_A_ROUND, self._keys("beats")
        before = store.multi_get(keys)
        while time.monotonic() < deadline:
            if all(int(now) > int(then) + 1 for now, then in zip(store.multi_get(keys), before, strict=True)):
                return
            time.sleep(0.1)

    def leave(self, store: dist.Store) -> None:
        """From here on, this rank is not missed."""
        store.set(f"left/{self._rank}", "")

    def all_have_left(self, store: dist.Store) -> bool:
        return store.check(self._keys("left"))

    def _watch_next(self, rank: int) -> None:
        self._watched = (rank + 1) % self._size
        self._address = self._store.get(f"address/{self._watched}").decode(), int(self._doors[self._watched][0])
        self._silence, self._has_answered = Silence(), False
        self._beats = 0

    def _knock(self) -> None:
        """The kernel accepts a connection even for a frozen process. Only one that runs hangs up in return."""
        with socket.create_connection(self._address, _SECONDS_TO_ANSWER) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}/{rank}" for rank in range(self._size)]


def has_been_silent() -> str:
    return f"has not answered for {SECONDS_OF_SILENCE} seconds. Check that host and its network"
