"""What a server is started with, and its fixed limits. docs/serving.md says what each is for."""

from dataclasses import dataclass, field
from pathlib import Path

MOST_NESTED = 8
MOST_IDS, LONGEST_SEQUENCE, MOST_TOP = 1_000_000, 4096, 10_000
BODY_SECONDS, WAITING_SECONDS = 10.0, 2.0
BODIES_AT_ONCE = 16  # of the largest size, in bytes


@dataclass(frozen=True, kw_only=True)
class Settings:
    """checks_host: a request must name loopback as its host. shared: where the workers keep their counts."""

    path: Path
    threads: int
    most_bytes: int
    most_rows: int
    most_waiting: int
    poll_seconds: float
    token: str | None = field(repr=False)
    checks_host: bool
    shared: Path
