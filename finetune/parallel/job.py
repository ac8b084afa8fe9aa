"""The launcher's key-value store: where the processes of a job meet, and where a failing one tells the others."""

import functools
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from finetune.parallel.addresses import keep_gloo_off_loopback, own_address

_POLL_SECONDS = 0.25
_SECONDS_TO_LEAVE = 3


@functools.cache
def job_store() -> dist.Store:
    """The store, under a prefix that this attempt alone uses. Returns when all ranks have joined."""
    shared, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"finetune/{_attempt(shared, rank, size)}", shared)
    address = own_address(store, rank, size)
    store.set(f"address/{rank}", address)
    if os.environ.get("LOCAL_WORLD_SIZE") != str(size):
        keep_gloo_off_loopback(address)
    return store


def _attempt(store: dist.Store, rank: int, size: int) -> str:
    """torchrun keeps its store across restarts, and the addresses that a dead attempt left in it would be dialled.

    Its restart count is no prefix, since nodes can disagree on it. So each rank asks rank 0, under a key of its own.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"finetune/asks/{rank}", token)
        attempt = store.get(f"finetune/answers/{token}").decode()
        store.add(f"finetune/{attempt}/joined", 1)
        return attempt
    while store.add(f"finetune/{token}/joined", 0) < size - 1:
        for other in range(1, size):
            store.set(f"finetune/answers/{store.get(f'finetune/asks/{other}').decode()}", token)
        time.sleep(0.02)
    return token


@contextmanager
def ending_together() -> Iterator[Callable[[Callable[[], int]], int]]:
    """End this process as soon as another has reported a failure, even from inside a collective.

    Yields `report_once(report)`, which calls `report` on the first rank to fail and returns its exit code on all.
    """
    store, finished = job_store(), threading.Event()
    # A connection of its own, which no blocking call holds up.
    watched = store.clone()  # type: ignore[attr-defined]

    def watch() -> None:
        try:
            while not finished.wait(_POLL_SECONDS):
                if watched.check(["exit_code"]) and not finished.is_set():
                    code = int(watched.get("exit_code"))
                    _leave(watched)
                    os._exit(code)
        except dist.DistError:
            print("error: The launcher or the first rank is gone, so this rank ends too.", file=sys.stderr, flush=True)
            os._exit(1)

    def report_once(report: Callable[[], int]) -> int:
        finished.set()
        with suppress(dist.DistError):
            if store.add("failures", 1) > 1:
                store.wait(["exit_code"], timedelta(seconds=10))
                return int(store.get("exit_code"))
        code = report()
        with suppress(dist.DistError):
            store.set("exit_code", str(code))
        return code

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield report_once
    finally:
        finished.set()
        watcher.join()
        _leave(store)


def _leave(store: dist.Store) -> None:
    """The first rank may be the store's host, so it goes last."""
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    with suppress(dist.DistError):
        store.add("left", 1)
        while os.environ["RANK"] == "0" and time.monotonic() < deadline:
            if store.add("left", 0) >= int(os.environ["WORLD_SIZE"]):
                return
            time.sleep(0.02)
