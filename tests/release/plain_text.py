"""The text formats of docs/data/slots.md and docs/data/readers.md, a line at a time. A bad line raises ValueError."""

import re
from decimal import Decimal

from slotrec.data.id_rules import IdRule

BOM = b"\xef\xbb\xbf"

_REAL = re.compile(rb"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_INTEGER = re.compile(rb"[+-]?[0-9]+")
_SPACES = ["\0", "\xa0", "\u3000", "\ufeff", "\u2028", "\u2029", "\u202f", *map(chr, range(0x2000, 0x200C))]
_ODD_SPACE = re.compile("|".join(_SPACES).encode())


def need(condition):
    if not condition:
        raise ValueError


def lines_of(data):
    """(offset, tokens) of each line that has any."""
    for line in re.finditer(rb"[^\r\n]+", data):
        text = re.sub(b"^(%s)+" % BOM, b"", line[0])
        if tokens := text.split():
            yield line.end() - len(text), tokens


def real(text):
    need(_REAL.fullmatch(text) and abs(float(text)) < 2.0**128 - 2.0**103)
    return float(text)


def is_integer(text):
    return bool(_INTEGER.fullmatch(text)) and -(2**63) <= Decimal(text.decode()) < 2**64


def integer(text):
    need(is_integer(text))
    return int(Decimal(text.decode()))


class TooCloseToTell(Exception):
    """A label differs from an allowed one by less than a float64's step, so a parser may take it or refuse it."""


def label(text, allowed):
    """What is too small for a float is still not 0."""
    need(not allowed or (real(text) in allowed and (real(text) or not re.match(rb"[^eE]*[1-9]", text))))
    if allowed and real(text) and Decimal(text.decode()) != real(text):
        raise TooCloseToTell
    return real(text)


def weighted_id(text, rule, fold):
    value, colon, weight = text.partition(b":")
    value = integer(value) % 2**64
    need(not rule.size or fold or value < rule.size)
    return value % (rule.size or 2**64), real(weight) if colon else 1.0


def slot_row(tokens, layout):
    """(The ids and weights of each sparse slot, the dense values and then the labels), or None for a comment."""
    schema, found = layout.schema, {name: [] for name in layout.slot_names}
    spellings = {name: set() for name in found}
    for number, token in enumerate(tokens):
        if number == 0 and not schema.labels and _REAL.fullmatch(token) and abs(float(token)) < 2.0**128 - 2.0**103:
            continue  # a libffm line's label
        written, colon, value = token.partition(b":")
        names = [name for name in found if name.encode() == written]
        if len(names := names or [name for name in found if name.encode().lower() == written.lower()]) == 1:
            need(colon)
            found[names[0]].append(value)
            spellings[names[0]].add(names[0].encode() == written)
        elif number == 0 and token.startswith(b"#") and not colon:
            return None
        else:
            need(not _ODD_SPACE.search(token))
    need(any(found.values()) and all(len(own) < 2 for own in spellings.values()))
    bags, numbers = [], []
    for name in schema.sparse:
        rule = layout.rules.get(name, IdRule())
        need(rule.length in (None, len(found[name])))
        padding = [] if layout.padding is None else [(layout.padding % 2**64, 1.0)]
        bags.append([weighted_id(text, rule, layout.hash_ids) for text in found[name]] or padding)
    for slot in schema.dense:
        need(len(found[slot.name]) in (0, slot.width))
        numbers += [real(text) for text in found[slot.name]] or [layout.padding or 0] * slot.width
    for name in schema.labels:
        (text,) = found[name]
        need(name in layout.real_labels or is_integer(text))
        numbers.append(label(text, (0, 1) * layout.binary))
    return bags, numbers


def libfm_row(tokens, layout):
    if tokens[0].startswith(b"#"):
        return None
    numbers, rule = [], layout.rules.get("features", IdRule())
    try:
        value, tokens = label(tokens[0], (-1, 0, 1) * (layout.binary and len(layout.schema.labels))), tokens[1:]
        numbers = [max(value, 0) if layout.binary else value] * len(layout.schema.labels)
    except ValueError:
        need(not layout.schema.labels)
    if tokens and tokens[0].startswith(b"qid:"):
        integer(tokens[0][4:])
        tokens = tokens[1:]
    bag = []
    for token in tokens:
        if token.startswith(b"#"):
            break
        need(b":" in token)
        bag.append(weighted_id(token, rule, layout.hash_ids))
    need(rule.length in (None, len(bag)))
    return [bag], numbers


def multislot_row(tokens):
    """The values of each output: integers where they are written so."""
    outputs, at = [], 0
    while at < len(tokens):
        need(0 <= (size := integer(tokens[at])) < len(tokens) - at)
        outputs.append([integer(text) if is_integer(text) else real(text) for text in tokens[at + 1 : at + 1 + size]])
        at += 1 + size
    return outputs


def parsed(data, row, *arguments):
    """The rows, and the offsets of the bad lines."""
    rows, bad = [], []
    for offset, tokens in lines_of(data):
        try:
            if (found := row(tokens, *arguments)) is not None:
                rows.append(found)
        except ValueError:
            bad.append(offset)
    return rows, bad
