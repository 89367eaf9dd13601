"""How results and log lines are written."""

import json
import logging
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Self

from slotrec.core import ConfigError, Pass, TrainingError
from slotrec.core.wording import count, printable


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Looks `sys.stderr` up each time, since a progress bar stands in for it."""
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def start_logging() -> None:
    log = logging.getLogger("slotrec")
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)


def print_pass(result: Pass) -> None:
    title = f"{result.runner}/{result.dataset} epoch {result.epoch}"
    title += f" ({result.checkpoint})" if result.checkpoint else ""
    metrics = " ".join(f"{name}={'undefined' if v is None else f'{v:.4f}'}" for name, v in result.metrics.items())
    skipped = f", {result.skipped_rows:,} skipped," if result.skipped_rows else ""
    speed = f"{result.rows / max(result.seconds, 1e-9):,.0f} rows/s"
    work = f"{count(result.rows, 'row')}{skipped} in {result.seconds:.1f} s, {speed}"
    print(printable(f"{title}: {metrics} [{work}]"), flush=True)


class Summary:
    """Prints each pass. On the way out it writes those that ended to `path`, unless an error came before any."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._passes: list[Pass] = []

    def __enter__(self) -> Self:
        path = self._path
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            raise ConfigError(
                f"--summary {printable(str(path))}: cannot be written. Name a file in a folder that exists."
            )
        return self

    def __call__(self, result: Pass) -> None:
        self._passes.append(result)
        print_pass(result)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._path and (self._passes or not error):
            try:
                self._path.write_text(json.dumps({"passes": list(map(asdict, self._passes))}, indent=1) + "\n")
            except OSError as failure:
                if not error:
                    raise TrainingError(f"--summary {printable(str(self._path))}: {failure.strerror}.") from None
