"""The thread that answers requests, which leaves the event loop free to read and to refuse others."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from slotrec.server.messages import Response
from slotrec.server.requests import too_busy
from slotrec.server.settings import MAX_MERGED_BODY_BYTES, QUEUE_TIMEOUT_SECONDS

Outcome = Response | Exception
Work = Callable[[str, Sequence[bytes]], Sequence[Outcome]]  # takes a route, and the bodies of some requests to it


class _Job(NamedTuple):
    route: str
    body: bytes
    arrived: float
    future: "asyncio.Future[Response]"

    @property
    def can_be_merged(self) -> bool:
        return self.route in ("predict", "recommend") and len(self.body) <= MAX_MERGED_BODY_BYTES


class WorkQueue:
    """Answers in the order of arrival. Small requests that are waiting go together, and none waits for another."""

    def __init__(self, work: Work) -> None:
        self._work, self._jobs = work, SimpleQueue[_Job | None]()

    def start(self) -> None:
        threading.Thread(target=self._run, name="slotrec-requests", daemon=True).start()

    def stop(self) -> None:
        self._jobs.put(None)

    def submit(self, route: str, body: bytes) -> "asyncio.Future[Response]":
        future = asyncio.get_running_loop().create_future()
        self._jobs.put(_Job(route, body, time.monotonic(), future))
        return future

    def _run(self) -> None:
        merged = list[_Job]()
        while job := self._jobs.get():
            if merged and not (job.can_be_merged and job.route == merged[0].route):
                self._answer(merged)
                merged = []
            merged.append(job)
            if not job.can_be_merged or self._jobs.empty():
                self._answer(merged)
                merged = []
            del job  # its error's traceback would keep a replaced bundle open until the next request

    def _answer(self, jobs: list[_Job]) -> None:
        oldest = time.monotonic() - QUEUE_TIMEOUT_SECONDS
        outcomes: list[Outcome] = [too_busy() for job in jobs if job.arrived < oldest]
        if fresh := jobs[len(outcomes) :]:
            try:
                outcomes += self._work(fresh[0].route, [job.body for job in fresh])
            except Exception as error:
                outcomes += [error] * len(fresh)
        with suppress(RuntimeError):  # the loop has ended
            jobs[0].future.get_loop().call_soon_threadsafe(_deliver, jobs, outcomes)


def _deliver(jobs: Sequence[_Job], outcomes: Sequence[Outcome]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
