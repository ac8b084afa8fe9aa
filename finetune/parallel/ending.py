"""Ending all ranks of a job, with one message, when one of them fails or is lost."""

import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from finetune.errors import TrainingError, first_line
from finetune.parallel import heartbeat, job
from finetune.parallel.heartbeat import Heartbeat, Silence, has_been_silent

Report = Callable[[], int]  # shows a failure, and returns its exit code

_POLL_SECONDS = 0.25
_SECONDS_TO_ABORT = 3
_SECONDS_TO_FINISH = 30
_last_words = threading.Lock()


@contextmanager
def ending_together() -> Iterator[Callable[[Report], int]]:
    """End this process as soon as another has failed or is lost, even from inside a collective.

    Yields `report_once(report)`, which calls `report` on the first rank to fail and returns its exit code on all.
    """
    store, watched, pulse = _joined()
    with _watchdog(heartbeat.SECONDS_OF_SILENCE, f"{_host_of_store(pulse)} {has_been_silent()}") as store_silence:
        ending = _Ending(store, watched, pulse, store_silence)
        try:
            yield ending.report_once
        finally:
            ending.finish()


class _Ending:
    def __init__(self, store: dist.Store, watched: dist.Store, pulse: Heartbeat, store_silence: Silence) -> None:
        self._store, self._pulse, self._store_silence = store, pulse, store_silence
        self._has_failed, self._finished, self._reporting = False, threading.Event(), threading.Lock()
        self._watcher = threading.Thread(target=self._watch, args=[watched], daemon=True)
        self._watcher.start()

    def report_once(self, report: Report) -> int:
        """The error may be only the echo of a lost rank. A watcher then names the cause, and this process ends."""
        self._has_failed = True
        with suppress(KeyboardInterrupt):
            try:
                self._pulse.wait_for_round(self._store)
            except dist.DistError:
                self._watcher.join()
        return self._report_if_first(report, self._store)

    def finish(self) -> None:
        self._finished.set()
        self._watcher.join()
        self._leave(self._store)

    def _watch(self, store: dist.Store) -> None:
        try:
            while not self._finished.wait(_POLL_SECONDS):
                if loss := self._pulse.beat():
                    self._exit(self._report_if_first(functools.partial(_show_loss, loss), store), store)
                if store.check(["exit_code"]):
                    self._exit(self._reported_code(store), store)
                self._store_silence.end()
        except dist.DistError:
            if not self._finished.is_set():
                _end_alone(f"{_host_of_store(self._pulse)} is gone. That host's log may say why")

    def _report_if_first(self, report: Report, store: dist.Store) -> int:
        with self._reporting:
            with suppress(dist.DistError):
                if store.add("failures", 1) > 1:
                    store.wait(["exit_code"], timedelta(seconds=10))
                    return self._reported_code(store)
            code = report()
            with suppress(dist.DistError):
                store.set("exit_code", f"{code} {os.environ['RANK']}")
            return code

    def _reported_code(self, store: dist.Store) -> int:
        """Each host may have a log of its own, which should not end without a word."""
        code, rank = map(int, store.get("exit_code").split())
        here, there = socket.gethostname(), self._pulse.host(rank)
        if here != there and store.add(f"told/{here}", 1) == 1:
            print(f"Rank {rank} has ended the job. The log on the host {there} says why.", file=sys.stderr, flush=True)
        return code

    def _exit(self, code: int, store: dist.Store) -> NoReturn:
        self._has_failed = True
        self._leave(store)
        os._exit(code)

    def _leave(self, store: dist.Store) -> None:
        """The first rank may be the store's host, so it goes last. A rank that lost the store would count as failed."""
        deadline = time.monotonic() + (_SECONDS_TO_ABORT if self._has_failed else _SECONDS_TO_FINISH)
        with suppress(dist.DistError):
            self._pulse.leave(store)
            while os.environ["RANK"] == "0" and time.monotonic() < deadline and not self._pulse.all_have_left(store):
                self._store_silence.end()
                time.sleep(0.02)


def _joined() -> tuple[dist.Store, dist.Store, Heartbeat]:
    """With a second connection for the watcher, which no blocking call holds up."""
    failure = f"Not all ranks could meet at {os.environ.get('MASTER_ADDR')}"
    remedy = "Check that every host has started the command and can reach that address"
    with _watchdog(job.SECONDS_TO_JOIN + heartbeat.SECONDS_OF_SILENCE, f"{failure}. {remedy}"):
        try:
            store = job.job_store()
            watched = store.clone()  # type: ignore[attr-defined]
            return store, watched, Heartbeat(watched)
        except dist.DistError as error:
            _end_alone(f"{failure} ({first_line(error)}). {remedy}")
        except TrainingError as error:
            _end_alone(str(error).removesuffix("."))


def _host_of_store(pulse: Heartbeat) -> str:
    return f"{pulse.name(0)}, or its launcher,"


@contextmanager
def _watchdog(seconds: float, loss: str) -> Iterator[Silence]:
    """End the process when the silence has lasted so long. A call to a store on a silent host never returns."""
    silence, finished = Silence(), threading.Event()

    def wait() -> None:
        while not finished.wait(_POLL_SECONDS):
            if silence.seconds() > seconds:
                _end_alone(loss)

    threading.Thread(target=wait, daemon=True).start()
    try:
        yield silence
    finally:
        finished.set()


def _show_loss(loss: str) -> int:
    remedy = "To resume training, start the job again with --resume_from_checkpoint auto."
    print(f"error: {loss}. {remedy}", file=sys.stderr, flush=True)
    return 1


def _end_alone(loss: str) -> NoReturn:
    """Without the store, each rank has to speak for itself."""
    with _last_words:
        os._exit(_show_loss(loss))
