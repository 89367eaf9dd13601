"""Small files that commands write."""

from contextlib import suppress
from pathlib import Path

from slotrec.recordio.files import Output


def write_whole(path: Path, data: bytes) -> None:
    """With its folders. The file has its name only once it is whole."""
    with suppress(OSError):  # writing will tell
        path.parent.mkdir(parents=True, exist_ok=True)
    file = Output(path)
    file.write(data)
    file.commit()
