"""Checking a pickle's sizes. The unpickler takes memory for any that it reads: gigabytes, for one wrong byte."""

import functools
import pickle
import pickletools
import re
from typing import Any

_SHORT = 128  # a longer string leaves the pattern, which needs a branch for each size
_PUT = re.compile(rb"p([0-9]{1,18})\n")
_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_ARGUMENTS = {opcode.code.encode("latin1"): opcode.arg.n if opcode.arg else 0 for opcode in pickletools.opcodes}
_NUMBERED = {code: _WIDTHS[size] for code, size in _ARGUMENTS.items() if size in _WIDTHS}
_NUMBERED |= {pickle.FRAME: 8, pickle.LONG_BINPUT: 4}


@functools.cache
def _harmless() -> re.Pattern[bytes]:
    """A run of opcodes that take little memory. One pattern is many times faster than a loop over them."""

    def having(*sizes: int) -> bytes:
        special = b"".join([pickle.STOP, pickle.FRAME, pickle.PUT, pickle.LONG_BINPUT, pickle.GLOBAL, pickle.INST])
        codes = (code for code, size in _ARGUMENTS.items() if size in sizes and code not in special)
        return b"[%s]" % re.escape(b"".join(codes))

    def counted(width: int) -> bytes:
        bodies = (b"%s.{%d}" % (re.escape(size.to_bytes(width, "little")), size) for size in range(_SHORT))
        return having(*(kind for kind, own in _WIDTHS.items() if own == width)) + b"(?:%s)" % b"|".join(bodies)

    forms = [having(size) + b"." * size for size in (0, 1, 2, 4, 8)]
    forms += counted(1), counted(4), having(pickletools.UP_TO_NEWLINE) + rb"[^\n]*+\n", rb"[ci][^\n]*+\n[^\n]*+\n"
    return re.compile(b"(?:%s)*+" % b"|".join([*forms, rb"r..\0\0", rb"p[0-9]{1,4}\n"]), re.DOTALL)


def check_sizes(data: Any) -> None:
    """Every string must lie in the data, and in its frame, and no place in the memo may be past the data's size."""
    at, end, run = 0, len(data), _harmless().match
    while True:
        at = run(data, at, end).end()  # type: ignore[union-attr]
        if at == end < len(data):
            end = len(data)
            continue
        if (code := bytes(data[at : at + 1])) == pickle.STOP:
            return
        if width := _NUMBERED.get(code):
            number, after = int.from_bytes(data[at + 1 : at + 1 + width], "little"), at + 1 + width
            after += 0 if code == pickle.LONG_BINPUT else number
        elif put := _PUT.match(data, at, end):
            number, after = int(put[1]), put.end()
        else:
            raise pickle.UnpicklingError(f"it is cut short or has an unknown opcode at byte {at:,}")
        if after > end or number > len(data) or (code == pickle.FRAME and end < len(data)):
            raise pickle.UnpicklingError(f"it is cut short or states an impossible size at byte {at:,}")
        at, end = (after - number, after) if code == pickle.FRAME else (after, end)
