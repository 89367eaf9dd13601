"""Slot text, libfm and MultiSlot: the kernels must accept, refuse and read each line as the plain parsers do."""

import math
from pathlib import Path

import numpy as np
from release import plain_text as plain
from release.mutations import attempt, check_message, sometimes

from slotrec.core import Batch, DenseSlot, Schema
from slotrec.data import FileSource, Layout, list_files
from slotrec.data.formats.binding import samples_to_batch
from slotrec.data.formats.command.multislot import parse_multislot
from slotrec.data.formats.slot_text import parser as text
from slotrec.data.id_rules import IdRule
from slotrec.io.listing import DataFile
from slotrec.io.splits import text_buffer

NAMES = [
    "a",
    "A",
    "ab",
    "aB",
    "b",
    "1",
    "10",
    "é",
    "É",
    "#",
    "qid",
    *("n" * size for size in (6, 7, 8, 14, 15, 16, 40)),
]
INTEGERS = [str(edge + step) for edge in (10**7, 10**8, 10**16, 2**53, 2**63, -(2**63), 2**64) for step in (-1, 0, 1)]
REALS = ["3.4028235e38", "3.4028236e38", "1e-46", "1e-400", "0e999", "1e99999999999999999999", "-.5", "5.", "1E+2"]
REALS += ["0." + "0" * 400 + "1e401", "1" + "0" * 400 + "e-400", "0" * 30 + "1", "0" * 5000]
WORDS = [*"  \t\n\r\v\f::#.-+eE019,;\0\xa0\u2003\u3000\ufeff\x1b", "\r\n", "nan", "inf", "qid:", "0" * 9, "9" * 19]
WORDS = [word.encode() for word in WORDS + INTEGERS + REALS] + [b"\xff", b"\xe2\x80", b"\xef\xbb"]


def prepare():
    for form in ("slot", "libfm"):
        text.SlotTextParser(Layout(schema=Schema(("features",)), format=form)).parse(as_text(b""), 0)
    parse_multislot(as_text(b""), None, 0)


def as_text(data):
    return text_buffer(DataFile(Path("part"), len(data), None), 0, data)


def some_id(rng):
    if rng.random() < 0.03:
        return rng.choice(INTEGERS)
    return rng.choice([""] * 12 + ["+", "-", "00"]) + str(
        rng.randrange(10 ** rng.choice([1, 1, 1, 2, 7, 8, 9, 16, 18]))
    )


def some_real(rng):
    match rng.randrange(12):
        case 0:
            return rng.choice(REALS[:-1])
        case 1 | 2:
            return repr(rng.uniform(-1, 1) * 10.0 ** rng.randint(-46, 38))
        case 3:
            return some_id(rng)
    return f"{rng.random() * rng.choice([1, 10, 1000]):.{rng.choice([0, 1, 2, 7, 8, 9, 15, 16, 17, 30])}f}"


def some_rule(rng):
    return IdRule(rng.choice([None] * 5 + [2]), rng.choice([None] * 7 + [10, 10**9]))


def some_text(rng, line):
    share, gaps = rng.choice([0, 0.1, 0.5]), rng.choice([[" "], [" "], [" ", " ", "\t", "  "]])
    lines = [
        "".join(token + rng.choice(gaps) for token in line()).removesuffix(rng.choice([" ", " ", ""]))
        + rng.choice(["\n", "\n", "\n", "\r\n", "\r"])
        for _ in range(rng.choice([1, 2, 5, 20]))
    ]
    return sometimes(rng, 0.2, b"".join(sometimes(rng, share, line.encode(), WORDS) for line in lines), WORDS)


def close(found, expected):
    """Within one step of a float32."""
    return len(found) == len(expected) and all(
        math.isclose(one, other, rel_tol=2**-23, abs_tol=2**-149) for one, other in zip(found, expected, strict=True)
    )


def check_rows(batch, rows, about):
    bags = [bag for own, _ in rows for bag in own]
    weights = np.ones(batch.ids.values.size) if batch.ids.weights is None else batch.ids.weights
    assert len(batch) == len(rows), about
    assert np.diff(batch.ids.offsets).tolist() == list(map(len, bags)), about
    assert batch.ids.values.view(np.uint64).tolist() == [value for bag in bags for value, _ in bag], about
    assert close(weights.tolist(), [weight for bag in bags for _, weight in bag]), about
    assert close(np.hstack([batch.dense, batch.labels]).ravel().tolist(), [n for _, own in rows for n in own]), about


def check_parser(rng, layout, line, plain_row):
    text._SCRATCH_CELLS = rng.choice([1, 30, 1000])  # small, so that it fills and an overrun is out of bounds
    parser, outcome = text.SlotTextParser(layout), "read"
    for _ in range(3):  # each parse finds what the previous one left in the scratch space
        data = some_text(rng, line)
        try:
            rows, bad = plain.parsed(data, plain_row, layout)
        except plain.TooCloseToTell:
            continue
        block = parser.parse(as_text(data), len(data))
        assert [line.offset for line in block.bad_lines] == bad, (layout, data)
        check_rows(block.rows, rows, (layout, data))
        outcome = "with bad lines" if bad else outcome
    Path("part").write_bytes(data)
    if not data.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")):  # which would be read as UTF-16 or UTF-32
        for line in block.bad_lines[:4]:
            check_message(line.describe(layout), "part:")
        if rng.random() < 0.05:
            check_file(rng, layout, rows, block.stats, data)
    return outcome


def check_file(rng, layout, rows, stats, data):
    options = {
        "batch_size": 7,
        "max_bad_rows": len(data),
        "split_bytes": rng.randint(len(data) // 8 + 1, 9 + len(data)),
    }
    batches = attempt(lambda: list(FileSource("data", list_files(["part"], ""), layout, **options).batches()), "part")
    assert bool(batches) == bool(rows and not (stats.zero_labels and stats.negative_labels)), (layout, data)
    if batches:
        check_rows(Batch.concat(batches), rows, (layout, data))


def slot_target(rng):
    names = rng.sample(NAMES, 9)
    sparse, labels = names[: rng.randint(0, 4)], names[6 : rng.choice([6, 7, 7, 7, 8])]
    dense = tuple(DenseSlot(name, (rng.randint(1, 3),)) for name in names[4 : rng.randint(4 + (not sparse), 6)])
    layout = Layout(
        schema=Schema(tuple(sparse), dense, tuple(labels)), padding=rng.choice([0, 0, None, -1, 7]),
        real_labels=frozenset(labels[: rng.randint(0, 1)]), binary=rng.random() < 0.7, hash_ids=rng.random() < 0.6,
        rules={name: some_rule(rng) for name in sparse},
    )  # fmt: skip

    def line():
        tokens = [f"{name}:{rng.randint(0, 1) if layout.binary else some_id(rng)}" for name in labels]
        for name in sparse:
            for _ in range(layout.rules[name].length or rng.choice([0, 1, 1, 1, 2, 9])):
                tokens.append(f"{name}:{some_id(rng)}" + (f":{some_real(rng)}" if rng.random() < 0.1 else ""))
        for own in dense:
            tokens += [f"{own.name}:{some_real(rng)}" for _ in range(own.width * (rng.random() < 0.9))]
        match rng.randrange(12):
            case 0:
                tokens.insert(rng.randint(0, len(tokens)), f"{names[8]}:1")
            case 1:
                return [token.swapcase() if rng.random() < 0.8 else token for token in tokens]
            case 2 | 3:
                rng.shuffle(tokens)
        return tokens

    return check_parser(rng, layout, line, plain.slot_row)


def libfm_target(rng):
    layout = Layout(
        schema=Schema(("features",), (), ("label",) * (rng.random() < 0.8)), format="libfm", binary=rng.random() < 0.7,
        hash_ids=rng.random() < 0.6, rules={"features": (rule := some_rule(rng))},
    )  # fmt: skip
    labels = rng.choice([["0", "1"], ["-1", "+1", "1.0"]])

    def line():
        head = [rng.choice(labels) if layout.binary else some_real(rng)] * (rng.random() < 0.95)
        head += [f"qid:{some_id(rng)}"] * (rng.random() < 0.1)
        size = rule.length or rng.choice([0, 1, 3, 10])
        pairs = [f"{some_id(rng)}:{some_real(rng) if rng.random() < 0.5 else 1}" for _ in range(size)]
        return head + pairs + ["#", "1:x"] * (rng.random() < 0.1)

    return check_parser(rng, layout, line, plain.libfm_row)


def multislot_target(rng):
    kinds = rng.choices([some_id, some_real], k=rng.randint(1, 4))
    names = [f"o{number}" for number in range(len(kinds))] if rng.random() < 0.7 else None

    def line():
        tokens = []
        for kind in kinds:
            size = rng.choice([0, 1, 1, 2, 2, 6])
            tokens += [rng.choice([""] * 30 + ["+", "0" * 12]) + str(size), *(kind(rng) for _ in range(size))]
        return tokens

    def row(tokens):
        plain.need(len(outputs := plain.multislot_row(tokens)) == width)
        return outputs

    data, width = some_text(rng, line), len(kinds)
    samples = parse_multislot(as_text(data), names, len(data))
    for _, problem in samples.errors:
        check_message(problem)
    if not names:  # the first line sets the number of outputs, unless it is bad
        start, tokens = next(plain.lines_of(data), (0, []))
        try:
            width = len(plain.multislot_row(tokens))
        except ValueError:
            assert samples.errors[0][0] == start, data
            return "with bad lines"
    rows, bad = plain.parsed(data, row)
    assert ([start for start, _ in samples.errors], len(samples)) == (bad, len(rows)), data
    for column, cells in zip(samples.columns, zip(*rows, strict=True), strict=True):
        values = [value for cell in cells for value in cell]
        whole, exact = column.integers or (np.ones(len(values), bool), column.values)
        assert column.lengths.tolist() == list(map(len, cells)), data
        assert whole.tolist() == [isinstance(value, int) for value in values], data
        assert exact[whole].view(np.uint64).tolist() == [v % 2**64 for v in values if isinstance(v, int)], data
        assert not column.is_float or close(column.values.tolist(), values), data
    if names:
        cut = rng.randint(0, width)
        schema = Schema(tuple(names[:cut]), tuple(DenseSlot(name, (2,)) for name in names[cut:]))
        batch, faults = samples_to_batch(samples, Layout(schema=schema, outputs=tuple(names)))
        assert len(batch) + len(faults) == len(rows) and np.isfinite(batch.dense).all(), data
        dense = [value for at, own in enumerate(rows) if at not in faults for cell in own[cut:] for value in cell]
        assert close(batch.dense.ravel().tolist(), dense), (cut, data)
    return "with bad lines" if bad else "read"
