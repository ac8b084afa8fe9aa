"""The launcher's key-value store, where the processes of a job meet."""

import functools
import os
import time
import uuid

import torch.distributed as dist

from finetune.errors import TrainingError
from finetune.parallel.addresses import keep_gloo_off_loopback, own_address

SECONDS_TO_JOIN = 25 * 60  # under the store's own 30 minutes, whose error names no rank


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
        store.set(f"finetune/{attempt}/joined/{rank}", "")
        return attempt
    missing, deadline = list(range(1, size)), time.monotonic() + SECONDS_TO_JOIN
    while missing := [other for other in missing if not store.check([f"finetune/{token}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise TrainingError(
                f"These ranks have not joined the job in {SECONDS_TO_JOIN} seconds: {', '.join(map(str, missing))}. "
                "Check that every host has started the command."
            )
        for ask in (f"finetune/asks/{other}" for other in missing):
            if store.check([ask]):
                store.set(f"finetune/answers/{store.get(ask).decode()}", token)
        time.sleep(0.02)
    return token
