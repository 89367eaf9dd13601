"""Watching a folder, and keeping its newest valid bundle in service."""

import gc
import logging
import threading
import time
import traceback
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from slotrec.core import CheckpointError, SlotrecError
from slotrec.core.messages import printable, quote_all
from slotrec.inference.bundle import Bundle
from slotrec.inference.bundle_files import BUNDLE_FORMAT, find_bundles, is_recommender, reporting_damage
from slotrec.live.opening import default_store, open_store
from slotrec.live.store import Store
from slotrec.recommenders.stored import StoredRecommender
from slotrec.server.lists import ListService
from slotrec.server.mirror import refusal_in
from slotrec.server.monitoring import ServerMetrics
from slotrec.server.observing.request_log import RequestLog
from slotrec.server.service import ModelService
from slotrec.server.settings import ServerSettings

log = logging.getLogger("slotrec")

_RETRY_SECONDS = 30.0  # how soon an unchanged, refused bundle is tried again, as its base may have arrived

Service = ModelService | ListService


class BundleWatcher:
    """Swaps in newer bundles. A request reads `service` once, and so uses one bundle from start to end.

    refused: why a newer bundle is not in service. damage: why the bundle in service cannot be trusted.
    """

    service: Service

    def __init__(self, settings: ServerSettings, metrics: ServerMetrics, requests: RequestLog | None = None) -> None:
        self._settings, self._metrics, self._requests = settings, metrics, requests
        self.refused: str | None = None
        self.damage: str | None = None
        self._serving: tuple[object, ...] = ()
        self._failed: dict[Path, tuple[object, float, str]] = {}  # the files' stats, when they were tried, the error
        self.is_checked = False  # whether the first bundle's large files have been
        self._verified: set[tuple[Path, str]] = set()
        self._has_garbage = False  # whether a bundle was replaced or refused since the last garbage collection
        self.poll(verify=False)
        if not self._serving:
            raise CheckpointError(self.refused)

    def watch(self, ended: threading.Event) -> None:
        """Verify the first bundle's large tables, which went into service unchecked, and then poll until `ended`."""
        try:
            self._verify(self.service)
        except SlotrecError as error:
            self.damage, self._serving = str(error), ()
            log.warning("%s", error)
        self.is_checked = True
        while not ended.wait(self._settings.poll_seconds):
            try:
                self._free_old_bundles()
                self.poll()
                self._metrics.count_recent_rows()
            except Exception:  # the current bundle keeps serving, and the next poll may succeed
                log.warning("checking for a new bundle failed.\n%s", traceback.format_exc())

    def poll(self, verify: bool = True) -> None:
        """Swap in the newest bundle that opens, unless it is in service already."""
        paths = [path.resolve() for path in find_bundles(self._settings.path)]
        problems = []
        self._failed = {path: self._failed[path] for path in paths if path in self._failed}
        for path in paths:
            version = path, _file_stats(path, BUNDLE_FORMAT.manifest_name)
            if version == self._serving:
                break
            if (problem := self._try_to_serve(path, verify)) is None:
                self._serving = version
                break
            problems.append(problem)
        if not paths:
            problems.append(f"{printable(str(self._settings.path))} holds no bundle.")
            if self._serving and self.refused != problems[0]:
                log.warning("%s The current bundle stays in service.", problems[0])
        self.refused = refusal_in(self._settings.path) or (problems[0] if problems else None)

    def _free_old_bundles(self) -> None:
        """Unmap and close the bundles that the last poll replaced or refused, now that their requests have ended.

        Services and errors are in reference cycles, and Python may not look for those through many swaps.
        """
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()

    def _try_to_serve(self, path: Path, verify: bool) -> str | None:
        """Swap in a bundle, or return why it is refused. A recent refusal stands while the files are unchanged."""
        files = _file_stats(path, "*")
        files_before, tried_at, problem = self._failed.get(path, (None, 0.0, ""))
        if files == files_before and time.monotonic() - tried_at <= _RETRY_SECONDS:
            return problem
        self._has_garbage = self._metrics.in_service is not None
        try:
            service = self._open(path)
            if verify:
                self._verify(service)
            self._swap(service)
            return None
        except SlotrecError as error:
            if str(error) != problem:
                self._metrics.swaps.labels("refused").inc()
                log.warning("a bundle is skipped. %s", error)
            self._failed[path] = files, time.monotonic(), str(error)
            return str(error)

    def _open(self, path: Path) -> Service:
        if is_recommender(path):
            stored = StoredRecommender.open(path)
            with reporting_damage(path):
                return ListService(stored, self._store, self._metrics.stale_answers.inc, vars(self).get("service"))
        bundle = Bundle.open(path, self._settings.threads, spinning=False)
        return ModelService(bundle, self._settings, self._metrics, self._requests)

    @cached_property
    def _store(self) -> Store:
        return open_store(self._settings.store or default_store(str(self._settings.path)))

    def _verify(self, service: Service) -> None:
        """Check the checksums of the bundle and its bases, except those verified for the previous bundle."""
        for layer in service.chain:
            if (layer.path, layer.id) not in self._verified:
                layer.verify()
        self._verified = {(layer.path, layer.id) for layer in service.chain}

    def _swap(self, service: Service) -> None:
        old, bundle = self.service if self._metrics.in_service else None, service.chain[0]
        self.service, self._metrics.in_service, self.damage = service, (bundle, service.model), None
        self._metrics.watch_drift(service.bundle if isinstance(service, ModelService) else None)
        if old and old.chain[0].id != bundle.id:
            self._metrics.swaps.labels("taken").inc()
            log.info("Now serving %s, bundle %s.", printable(str(bundle.path)), bundle.id)
            if added := [name for name in service.fields if name not in old.fields]:
                log.warning("it has new fields, which are missing until requests give them: %s.", quote_all(added))


def _file_stats(folder: Path, pattern: str) -> set[tuple[str, int, int, int]]:
    """Return the name, size and times of each matching file, by which a change is noticed."""
    found = set()
    with suppress(OSError):  # the folder may be changing
        for path in folder.glob(pattern):
            stat = path.stat()
            found.add((path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return found
