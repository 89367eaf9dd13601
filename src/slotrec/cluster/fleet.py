"""The driver's hold on a cluster's processes: starting them, hearing from them, and noticing that they are lost."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from slotrec.cluster.host import Host
from slotrec.core import ConfigError, SlotrecError, TrainingError
from slotrec.core.errors import LostError
from slotrec.core.version import __version__
from slotrec.core.wording import printable

log = logging.getLogger("slotrec")

Ref = Any

POLL_SECONDS = 0.2

_QUIET_START, _MOST_FALSE_STARTS = 30.0, 3


class Member:
    """One process. `about` is what its role told at its start, and `status` what it told last."""

    def __init__(self, name: str, options: Mapping[str, Any], folder: Path | None) -> None:
        self.name, self.options, self.log_path = name, options, folder and folder / name
        self._actor: Any = self._spawn()
        self.starting: Ref = None
        self.spare = False  # whether the others can go on for as long as it takes to start
        self.about: Any = None
        self.status: Any = None
        self._ping: Ref = None
        self._pinged, self.silence, self._outdated = 0.0, 0.0, False

    def start(self, make: Callable[..., Any], *arguments: Any) -> None:
        self.starting, self.silence = self._actor.start.remote(__version__, make, *arguments), 0.0
        self._ping, self.status, self.spare = None, None, False
        self._role, self._false_starts = (make, *arguments), 0

    def call(self, method: str, *arguments: Any) -> Ref:
        return self._actor.call.remote(method, *arguments)

    def forget_status(self) -> None:
        """Also one that is on its way."""
        self.status, self._outdated = None, self._ping is not None

    def ask(self) -> Ref:
        return self._actor.status.remote()

    def result(self, ref: Ref) -> Any:
        """The errors of slotrec's own come as they are. Any other keeps its traceback."""
        try:
            return ray.get(ref)
        except RayTaskError as error:
            if isinstance(error.cause, LostError):
                raise LostError(str(error.cause)) from None
            log.warning("%s failed%s.", self.name, self.where)
            if isinstance(error.cause, SlotrecError | MemoryError):
                raise error.cause from None
            raise
        except RayError:
            raise MemberLostError(self, f"{self.name} died{self.where}") from None

    @property
    def where(self) -> str:
        return f" (its log is {printable(str(self.log_path))})" if self.log_path else ""

    def listen(self, seconds: float) -> list[str]:
        """Take in what has come in the last `seconds`. Returns its warnings."""
        now, warnings = time.monotonic(), []
        if ref := self.starting or self._ping:
            if not is_ready(ref):
                self.silence += seconds
            elif self.starting:
                self._hear_start()
            else:
                (warnings, status), self._ping, self.silence = self.result(ref), None, 0.0
                self.status, self._outdated = None if self._outdated else status, False
        if not (self.starting or self._ping) and now - self._pinged >= POLL_SECONDS:
            self._ping, self._pinged = self.ask(), now
        return warnings

    def kill(self) -> None:
        with suppress(RayError):
            ray.kill(self._actor)

    def _spawn(self) -> Any:
        return ray.remote(Host).options(max_concurrency=3, **self.options).remote(self.name, self.log_path)

    def _hear_start(self) -> None:
        """For a while Ray goes on placing processes on a node that has died."""
        try:
            self.about, self.starting, self.silence = self.result(self.starting), None, 0.0
        except MemberLostError:
            if self._false_starts == _MOST_FALSE_STARTS:
                raise
            self.kill()
            self._actor, self._false_starts = self._spawn(), self._false_starts + 1
            self.starting = self._actor.start.remote(__version__, *self._role)


class MemberLostError(LostError):
    def __init__(self, member: Member, message: str) -> None:
        super().__init__(message)
        self.member = member


def is_ready(ref: Ref) -> bool:
    return bool(ray.wait([ref], timeout=0)[0])


class Fleet:
    """Its members outlast a runner, so that the next need not wait for new processes."""

    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.start_timeout = self.timeout = 0.0
        self._folder: Path | None = None
        self._heard, self._said, self._logs = time.monotonic(), set[str](), set[Path]()

    def arrange(self, wanted: Mapping[str, Mapping[str, Any]], folder: Path | None) -> None:
        """Have a process for each name, with these Ray options, and its log in `folder`."""
        for name, member in list(self.members.items()):
            if wanted.get(name) != member.options or folder != self._folder or member.starting:
                self.members.pop(name).kill()
        self._folder = folder
        for name, options in wanted.items():
            if name not in self.members:
                self._begin_log(name)
                self.members[name] = Member(name, options, folder)

    def replace(self, member: Member) -> Member:
        member.kill()
        self.members[member.name] = Member(member.name, member.options, self._folder)
        return self.members[member.name]

    def disband(self) -> None:
        self.arrange({}, self._folder)

    def watch(self, refs: Sequence[Ref] = (), seconds: float = POLL_SECONDS) -> None:
        """Wait a little for any of `refs` or for a start, and then hear from everyone. Raises if one is lost."""
        if awaited := [*refs, *(member.starting for member in self.members.values() if member.starting)]:
            ray.wait(awaited, timeout=seconds)
        now = time.monotonic()
        passed, self._heard = min(now - self._heard, 1.0), now  # the driver's own absences are nobody's silence
        for member in self.members.values():
            self.tell(member.listen(passed))
            if member.starting:
                self._check_start(member)
            elif member.silence > self.timeout:
                raise MemberLostError(member, f"{member.name} was silent for {self.timeout:g} s{member.where}")

    def wait_for_starts(self) -> None:
        while any(member.starting for member in self.members.values()):
            self.watch()

    def gather(self, calls: Mapping[Member, Ref]) -> list[Any]:
        waiting, results = dict(calls), {}
        while waiting:
            self.watch(list(waiting.values()))
            for member in [member for member, ref in waiting.items() if is_ready(ref)]:
                results[member] = member.result(waiting.pop(member))
        return [results[member] for member in calls]

    def tell(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self._said:
                self._said.add(warning)
                log.warning("%s", warning)

    def _check_start(self, member: Member) -> None:
        if member.silence < min(_QUIET_START, self.start_timeout):
            return
        needs = {key: value for key, value in member.options.items() if key != "scheduling_strategy" and value}
        why = f" It needs a node with {needs} free." if needs else ""
        if member.silence < self.start_timeout or member.spare:
            self.tell([f"{member.name} has not started yet.{why}"])
        else:
            advice = "Add nodes, lower worker_num, server_num or thread_num, or raise start_timeout."
            raise TrainingError(f"{member.name} did not start within {self.start_timeout:g} s.{why}\n{advice}")

    def _begin_log(self, name: str) -> None:
        """An earlier job's log makes way; those of this job's own restarts are added to."""
        if self._folder and (path := self._folder / name) not in self._logs:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")
            except OSError as error:
                raise ConfigError(f"{printable(str(path))}: {error.strerror}. Choose another log_dir.") from None
            self._logs.add(path)
