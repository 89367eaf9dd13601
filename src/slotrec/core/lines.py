"""The lines of a text as a user's program is given them."""

from itertools import accumulate


def clean_lines(data: bytes) -> tuple[list[int], list[bytes]]:
    """The start of each line that is not blank, and the line without its end or a byte order mark."""
    raw = data.splitlines(keepends=True)
    lines = (line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") for line in raw)
    kept = [pair for pair in zip(accumulate(map(len, raw), initial=0), lines, strict=False) if pair[1].strip()]
    return [start for start, _ in kept], [line for _, line in kept]
