"""Numba kernels that parse slot text and libfm.

Both read `text[state[POSITION]:end]`, the complete lines of a `TextBuffer`, and append rows to their outputs. They
return at the end of the text, when the outputs are full, or at a bad line, of which nothing is kept. `state` then
says what is wrong and where to continue.
"""

import math

import numpy as np

from slotrec.data.id_rules import fits_count, fold_id, in_vocabulary
from slotrec.kernels.jit import F32, I32, I64, U8, F32x2, I64x2, helper, kernel
from slotrec.kernels.simd import load_word, peek, poke, shift_right, trailing_zeros, wrapping_add, wrapping_mul

# What a kernel returns.
(
    DONE, FULL, BAD_ID, BAD_NUMBER, BAD_WEIGHT, BAD_LABEL, NO_VALUE, NO_SLOTS, NO_LABEL, WRONG_COUNT, OUT_OF_RANGE,
    TWO_SPELLINGS, UNUSUAL_SPACE,
) = range(13)  # fmt: skip

# The entries of `state`. POSITION is the start of the next line, or of the bad one.
(
    POSITION, ROWS, USED, TOKEN, SLOT, FOUND, WEIGHTED, UNDECLARED, FIRST_UNDECLARED, OTHER_CASE, COMMENTS,
    LAST_ROW_PADDED, ZERO_LABELS, NEGATIVE_LABELS, STATE_SIZE,
) = range(15)  # fmt: skip

# The columns of `slots`. COUNT is the required number of values, as `IdRule.count` has it, and LIMIT a closed
# vocabulary's size or 2 for a binary label; 0 means no rule. HEAD and TAIL are the first 16 bytes of "name:", for
# comparison under their masks.
KIND, COLUMN, COUNT, LIMIT, NAME_AT, NAME_SIZE, HEAD, HEAD_MASK, TAIL, TAIL_MASK, FOLLOWER, SLOT_COLUMNS = range(12)
# The kinds of slot. A leading label has no name and opens the line, as in libffm.
SPARSE, DENSE, INTEGER_LABEL, REAL_LABEL, LEADING_LABEL = range(5)

_LF, _CR, _SPACE, _TAB, _COLON, _MINUS, _PLUS, _DOT, _ZERO, _HASH = b"\n\r \t:-+.0#"
_QID = int.from_bytes(b"qid:", "little")
_WIDE_SPACE, _ZERO_WIDTH_SPACE = (int.from_bytes(space.encode(), "little") for space in "\u3000\ufeff")
_TENS = 10 ** np.arange(9, dtype=np.int64)
_POWERS = np.array([float(10**n) for n in range(309)])
_FLOAT32_END = 2.0**128 - 2.0**103  # the smallest number that rounds to infinity
_TOP_BITS = 0x8080808080808080 - (1 << 64)
_UNSIGNED_TENTH = (2**64 - 1) // 10


def name_key(name: bytes) -> int:
    """Hash a slot's name, ignoring letter case, exactly as `_find_slot` does."""
    key = 0
    for byte in name.lower():
        key = (key * 31 + byte) & 0xFFFFFFF
    return key


@helper
def is_space(byte: int) -> bool:
    return byte == _SPACE or _TAB <= byte <= _CR


@helper
def is_line_end(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@helper
def _lower(byte: int) -> int:
    return byte + 32 if 65 <= byte <= 90 else byte


@helper
def skip_blanks(text: U8, at: int) -> int:
    while is_space(peek(text, at)) and not is_line_end(peek(text, at)):
        at += 1
    return at


@helper
def _line_end(text: U8, at: int) -> int:
    while not is_line_end(peek(text, at)):
        at += 1
    return at


@helper
def _digits(text: U8, at: int) -> tuple[int, int]:
    """Parse up to eight digits at once, without branches. Return their value and their count."""
    lanes = load_word(text, at) ^ 0x3030303030303030
    size = trailing_zeros((wrapping_add(lanes & 0x7F7F7F7F7F7F7F7F, 0x7676767676767676) | lanes) & _TOP_BITS) >> 3
    lanes = (lanes << (32 - 4 * size)) << (32 - 4 * size)
    lanes = shift_right(wrapping_mul(lanes, 2561), 8) & 0x00FF00FF00FF00FF
    lanes = shift_right(wrapping_mul(lanes, 6553601), 16) & 0x0000FFFF0000FFFF
    return shift_right(wrapping_mul(lanes, 42949672960001), 32), size


@helper
def parse_integer(text: U8, at: int) -> tuple[int, int]:
    """Parse an integer from -2^63 to 2^64-1. Return its 64 bits and its end, which is -1 if there is no integer."""
    value, size = _digits(text, at)
    if 0 < size < 8:
        return value, at + size
    negative = peek(text, at) == _MINUS
    if negative or peek(text, at) == _PLUS:
        at += 1
        value, size = _digits(text, at)
    if size == 0:
        return 0, -1
    at += size
    more, size = _digits(text, at)
    value, at = value * _TENS[size] + more, at + size
    while 0 <= peek(text, at) - _ZERO <= 9:
        digit = peek(text, at) - _ZERO
        if value < 0 or value > _UNSIGNED_TENTH or (value == _UNSIGNED_TENTH and digit > 5):
            return 0, -1
        value, at = wrapping_add(wrapping_mul(value, 10), digit), at + 1
    if negative and value < 0 and value << 1 != 0:
        return 0, -1
    return (wrapping_mul(value, -1) if negative else value), at


@helper
def parse_float(text: U8, at: int) -> tuple[float, int]:
    """Parse a decimal number. Return its value and its end, which is -1 unless the number is a finite float32."""
    sign = 1.0
    if peek(text, at) == _MINUS or peek(text, at) == _PLUS:
        sign = -1.0 if peek(text, at) == _MINUS else 1.0
        at += 1
    start, mantissa, exponent = at, 0, 0
    while 0 <= peek(text, at) - _ZERO <= 9:
        if mantissa < 10**17:
            mantissa = mantissa * 10 + peek(text, at) - _ZERO
        else:
            exponent += 1
        at += 1
    if peek(text, at) == _DOT:
        start, at, size = start + 1, at + 1, 8
        while size == 8 and mantissa < 10**10:
            more, size = _digits(text, at)
            mantissa, exponent, at = mantissa * peek(_TENS, size) + more, exponent - size, at + size
        while size == 8 and 0 <= peek(text, at) - _ZERO <= 9:
            if mantissa < 10**17:
                mantissa, exponent = mantissa * 10 + peek(text, at) - _ZERO, exponent - 1
            at += 1
    if at == start:
        return 0.0, -1
    if peek(text, at) | 32 == 101:  # e or E
        negative = peek(text, at + 1) == _MINUS
        start = at = at + 1 + (negative or peek(text, at + 1) == _PLUS)
        power = 0
        while 0 <= peek(text, at) - _ZERO <= 9:
            power, at = min(power * 10 + peek(text, at) - _ZERO, 10**9), at + 1
        if at == start:
            return 0.0, -1
        exponent += -power if negative else power
    value = mantissa / _POWERS[min(-exponent, 308)] if exponent <= 0 else mantissa * _POWERS[min(exponent, 308)]
    return sign * value, at if value < _FLOAT32_END else -1


@helper
def _id_and_weight(text: U8, at: int, limit: int, fold: bool) -> tuple[int, int, float, int]:
    """Parse "id" or "id:weight" into (status, id, weight, end). `limit` is a closed vocabulary's size, or 0."""
    value, at = parse_integer(text, at)
    weight = 1.0
    if at < 0:
        return BAD_ID, 0, weight, 0
    if peek(text, at) == _COLON:
        weight, at = parse_float(text, at + 1)
        if at < 0 or not is_space(peek(text, at)):
            return BAD_WEIGHT, 0, weight, 0
    elif not is_space(peek(text, at)):
        return BAD_ID, 0, weight, 0
    if not in_vocabulary(value, limit):
        if not fold:
            return OUT_OF_RANGE, 0, weight, 0
        value = fold_id(value, limit)
    return DONE, value, weight, at


@helper
def _starts_with(text: U8, at: int, slots: I64x2, slot: int) -> bool:
    entry = slot * SLOT_COLUMNS
    head_matches = load_word(text, at) & peek(slots, entry + HEAD_MASK) == peek(slots, entry + HEAD)
    return head_matches and load_word(text, at + 8) & peek(slots, entry + TAIL_MASK) == peek(slots, entry + TAIL)


@helper
def _find_slot(text: U8, at: int, slots: I64x2, names: U8, buckets: I32) -> tuple[int, bool, int]:
    """Look up a token's name. Return its slot or -1, whether it matched only in another letter case, and its end."""
    key, end = 0, at
    while peek(text, end) != _COLON and not is_space(peek(text, end)):
        key, end = (key * 31 + _lower(peek(text, end))) & 0xFFFFFFF, end + 1
    near, near_count = -1, 0
    probe = key & (buckets.size - 1)
    while buckets[probe] >= 0:
        slot = peek(buckets, probe)
        same = alike = slots[slot, NAME_SIZE] == end - at
        for i in range(end - at if same else 0):
            declared = peek(names, slots[slot, NAME_AT] + i)
            same &= declared == peek(text, at + i)
            alike &= _lower(declared) == _lower(peek(text, at + i))
        if same:
            return slot, False, end
        if alike:
            near, near_count = slot, near_count + 1
        probe = (probe + 1) & (buckets.size - 1)
    return (near if near_count == 1 else -1), True, end


@helper
def _skip_token(text: U8, at: int) -> int:
    """Return the end of an undeclared token, or -1 if it holds a NUL or a Unicode space that may hide another token."""
    while not is_space(peek(text, at)):
        three = load_word(text, at) & 0xFFFFFF
        general_space = three & 0xFFFF == 0x80E2 and (0x80 <= three >> 16 <= 0x8B or three >> 16 in (0xA8, 0xA9, 0xAF))
        if three & 0xFF == 0 or three & 0xFFFF == 0xA0C2 or three in (_WIDE_SPACE, _ZERO_WIDTH_SPACE) or general_space:
            return -1
        at += 1
    return at


@helper
def _fail(state: I64, status: int, token: int, slot: int, found: int) -> int:
    state[TOKEN], state[SLOT], state[FOUND] = token, slot, found
    return status


@helper
def _plain_tokens(
    text: U8, at: int, slot: int, slots: I64x2, counts: I64, ids: I64, owners: I32, used: int, numbers: F32x2, row: int
) -> tuple[int, int, int]:
    """The fast path: consume tokens of the most common form, and return the new (at, slot, used).

    That form is the name of the previous token's slot or of its FOLLOWER, an unsigned number without exponent or
    weight, and one space.
    """
    while True:
        found = slot
        if not _starts_with(text, at, slots, found):
            found = peek(slots, slot * SLOT_COLUMNS + FOLLOWER)
            if not _starts_with(text, at, slots, found):
                return at, slot, used
        entry = found * SLOT_COLUMNS
        start, seen = at + peek(slots, entry + NAME_SIZE) + 1, peek(counts, found)
        if peek(slots, entry + KIND) == SPARSE:
            value, size = _digits(text, start)
            end = start + size
            if size == 8:
                value, end = parse_integer(text, start)
            limit = peek(slots, entry + LIMIT)
            if end <= start or peek(text, end) != _SPACE or not in_vocabulary(value, limit):
                return at, slot, used
            poke(ids, used, value)
            poke(owners, used, found)
            used += 1
        else:
            value, places, end = peek(text, start) - _ZERO, 0, start + 1
            if not 0 <= value <= 9 or peek(slots, entry + KIND) != DENSE or seen >= peek(slots, entry + COUNT):
                return at, slot, used
            if peek(text, end) == _DOT:
                more, places = _digits(text, end + 1)
                value = value * peek(_TENS, places) + more
                if places == 8:
                    more, size = _digits(text, end + 9)
                    value, places = value * peek(_TENS, size) + more, 8 + size
                end += 1 + places
            if peek(text, end) != _SPACE:
                return at, slot, used
            poke(numbers, row + peek(slots, entry + COLUMN) + seen, value / peek(_POWERS, places))
        poke(counts, found, seen + 1)
        at, slot = end + 1, found


@helper
def _leading_label(text: U8, first: int, slots: I64x2, state: I64, counts: I64, numbers: F32x2, row: int) -> int:
    """Read any label without a name that opens a line. Return where the tokens start, or -1 if the label is bad."""
    last = slots.shape[0] - 1
    kind = slots[last, KIND]
    if INTEGER_LABEL <= kind < LEADING_LABEL:
        return first
    label, after = parse_float(text, first)
    if after < 0 or not is_space(peek(text, after)):
        return first
    if kind == LEADING_LABEL:  # in rows to predict, such a label is ignored
        binary = slots[last, LIMIT] > 0
        if binary and label != 0 and math.fabs(label) != 1:
            return -1
        counts[last], numbers[row, slots[last, COLUMN]] = 1, max(label, 0.0) if binary else label
        state[ZERO_LABELS] += binary and label == 0
        state[NEGATIVE_LABELS] += binary and label < 0
    return skip_blanks(text, after)


@helper
def _check_line(
    first: int, slots: I64x2, sparse: int, fixed_lengths: bool, state: I64, counts: I64, other_case: I64, respelled: int
) -> tuple[int, int]:
    """Check a line as a whole, by the `counts` of its slots' tokens. Return a status, and how many slots it lacks."""
    total, absent = slots.shape[0], 0
    for s in range(sparse, total):
        if peek(counts, s) != 0 and peek(counts, s) != peek(slots, s * SLOT_COLUMNS + COUNT):
            return _fail(state, WRONG_COUNT, -1, s, peek(counts, s)), 0
    for s in range(total):
        absent += peek(counts, s) == 0
    if absent == total:
        return _fail(state, NO_SLOTS, first, 0, 0), 0
    for s in range(total - 1 if absent or respelled else -1, -1, -1):
        if 0 < other_case[s] < counts[s]:
            return _fail(state, TWO_SPELLINGS, -1, s, 0), 0
        if counts[s] == 0 and slots[s, KIND] >= INTEGER_LABEL:
            return _fail(state, NO_LABEL, -1, s, 0), 0
        other_case[s] = 0
    for s in range(sparse if fixed_lengths else 0):
        if not fits_count(counts[s], slots[s, COUNT]):
            return _fail(state, WRONG_COUNT, -1, s, counts[s]), 0
    return DONE, absent


@helper
def _lay_out_row(
    slots: I64x2, sparse: int, padding: I64, row: int, used: int, counts: I64, padded: I64,
    ids: I64, weights: F32, offsets: I64, numbers: F32x2,
) -> int:  # fmt: skip
    """Pad a row's absent slots, write its offsets, and return its end. A sparse slot's count becomes its start."""
    for s in range(slots.shape[0]):
        padded[s] += counts[s] == 0
        if s < sparse:
            if counts[s] == 0 and padding.size:
                ids[used], weights[used] = padding[0], 1
                used += 1
            counts[s], used = used, used + counts[s]
            poke(offsets, row * sparse + s + 1, used)
        elif counts[s] == 0:
            for i in range(slots[s, COUNT]):
                numbers[row, slots[s, COLUMN] + i] = padding[0] if padding.size else 0
    return used


@kernel
def parse_slots(
    text: U8, end: int, slots: I64x2, names: U8, buckets: I32, sparse: int, padding: I64, fold: bool, state: I64,
    ids: I64, weights: F32, offsets: I64, numbers: F32x2, padded: I64,
    counts: I64, other_case: I64, owners: I32, unsorted_ids: I64, unsorted_weights: F32,
) -> int:  # fmt: skip
    """Parse `slot:value` tokens. Sparse slots come first in `slots`; dense slots and labels go to `numbers`.

    `padding` has one entry, or none. `weights` arrives filled with ones. `padded` counts the rows that lack each slot.
    The last five arrays are scratch space. A slot's FOLLOWER is the slot that most recently came after it, so a name
    is nearly always recognised without a search.
    """
    total, slot = slots.shape[0], 0
    fixed_lengths = False
    for s in range(total):
        other_case[s] = 0
        fixed_lengths |= s < sparse and slots[s, COUNT] != 0
    while state[POSITION] < end:
        row, used = state[ROWS], state[USED]
        first = skip_blanks(text, state[POSITION])
        if is_line_end(peek(text, first)):
            state[POSITION] = first + 1
            continue
        if row == numbers.shape[0]:
            return FULL
        for s in range(total):
            counts[s] = 0
        taken, undeclared, respelled, comment = used, 0, 0, False
        at = _leading_label(text, first, slots, state, counts, numbers, row)
        if at < 0:
            return _fail(state, BAD_LABEL, first, total - 1, 0)
        while True:
            at, slot, taken = _plain_tokens(
                text, at, slot, slots, counts, ids, owners, taken, numbers, row * numbers.shape[1]
            )
            token = at = skip_blanks(text, at)
            if is_line_end(peek(text, at)):
                break
            found = slot
            if not _starts_with(text, at, slots, found):
                found = peek(slots, slot * SLOT_COLUMNS + FOLLOWER)
                if not _starts_with(text, at, slots, found):
                    found, case_differs, at = _find_slot(text, at, slots, names, buckets)
                    if found < 0:
                        comment = token == first and peek(text, token) == _HASH and peek(text, at) != _COLON
                        at = _line_end(text, at) if comment else _skip_token(text, token)
                        if at < 0:
                            return _fail(state, UNUSUAL_SPACE, token, 0, 0)
                        if state[FIRST_UNDECLARED] < 0 and not comment:
                            state[FIRST_UNDECLARED] = first
                        at, undeclared = skip_blanks(text, at), undeclared + 1
                        continue
                    if peek(text, at) != _COLON:
                        return _fail(state, NO_VALUE, token, found, 0)
                    other_case[found] += case_differs
                    respelled += case_differs
                    slots[slot, FOLLOWER] = found
            slot = found
            entry = slot * SLOT_COLUMNS
            at = token + peek(slots, entry + NAME_SIZE) + 1
            seen, limit, kind = peek(counts, slot), peek(slots, entry + LIMIT), peek(slots, entry + KIND)
            counts[slot] = seen + 1
            if kind == SPARSE:
                status, value, weight, at = _id_and_weight(text, at, limit, fold)
                if status != DONE:
                    return _fail(state, status, token, slot, 0)
                ids[taken], owners[taken] = value, slot
                if weight != 1:
                    weights[taken], state[WEIGHTED] = weight, 1
                taken += 1
            else:
                if kind == INTEGER_LABEL and not is_space(peek(text, max(parse_integer(text, at)[1], token))):
                    return _fail(state, BAD_LABEL, token, slot, 0)
                number, at = parse_float(text, at)
                if at < 0 or not is_space(peek(text, at)) or (limit > 0 and number != 0 and number != 1):
                    return _fail(state, BAD_NUMBER if kind == DENSE else BAD_LABEL, token, slot, 0)
                if seen < peek(slots, entry + COUNT):
                    numbers[row, peek(slots, entry + COLUMN) + seen] = number
            at = skip_blanks(text, at)
        if comment:
            state[POSITION], state[COMMENTS] = at + 1, state[COMMENTS] + 1
            continue

        status, absent = _check_line(first, slots, sparse, fixed_lengths, state, counts, other_case, respelled)
        if status != DONE:
            return status
        unsorted = False
        for i in range(used + 1, taken):
            unsorted |= peek(owners, i) < peek(owners, i - 1)
        if unsorted or absent:  # sort the ids by slot
            for i in range(used, taken):
                poke(unsorted_ids, i - used, peek(ids, i))
                poke(unsorted_weights, i - used, peek(weights, i))
            end_of_row = _lay_out_row(slots, sparse, padding, row, used, counts, padded, ids, weights, offsets, numbers)
            for i in range(used, taken):
                place = peek(counts, peek(owners, i))
                poke(ids, place, peek(unsorted_ids, i - used))
                poke(weights, place, peek(unsorted_weights, i - used))
                poke(counts, peek(owners, i), place + 1)
            used = end_of_row
        else:
            for s in range(sparse):
                used += peek(counts, s)
                poke(offsets, row * sparse + s + 1, used)
        state[POSITION], state[ROWS], state[USED] = at + 1, row + 1, used
        state[LAST_ROW_PADDED] = absent if at == end else 0
        state[UNDECLARED] += undeclared
        state[OTHER_CASE] += respelled
    return DONE


@kernel
def parse_libfm(
    text: U8, end: int, slots: I64x2, fold: bool, state: I64, ids: I64, weights: F32, offsets: I64, numbers: F32x2
) -> int:
    """Parse `label id:value ...` lines. `slots` describes the features, and then the label if one is required."""
    while state[POSITION] < end:
        row, used = state[ROWS], state[USED]
        first = skip_blanks(text, state[POSITION])
        if is_line_end(peek(text, first)) or peek(text, first) == _HASH:
            state[POSITION] = _line_end(text, first) + 1
            state[COMMENTS] += peek(text, first) == _HASH
            continue
        if row == numbers.shape[0]:
            return FULL
        label, at = parse_float(text, first)
        binary = len(slots) > 1 and slots[1, LIMIT] > 0
        if at < 0 or not is_space(peek(text, at)) or (binary and label != 0 and math.fabs(label) != 1):
            if len(slots) > 1:
                return _fail(state, BAD_LABEL, first, 1, 0)
            at = first
        at = skip_blanks(text, at)
        if load_word(text, at) & 0xFFFFFFFF == _QID:
            token, at = at, parse_integer(text, at + 4)[1]
            if at < 0 or not is_space(peek(text, at)):
                return _fail(state, BAD_ID, token, 0, 0)
            at = skip_blanks(text, at)
        while not is_line_end(peek(text, at)) and peek(text, at) != _HASH:
            token = at
            status, value, weight, at = _id_and_weight(text, at, slots[0, LIMIT], fold)
            if status == DONE and peek(text, parse_integer(text, token)[1]) != _COLON:
                status = NO_VALUE
            if status != DONE:
                return _fail(state, status, token, 0, 0)
            ids[used], weights[used] = value, weight
            state[WEIGHTED] |= weight != 1
            at, used = skip_blanks(text, at), used + 1
        if not fits_count(used - state[USED], slots[0, COUNT]):
            return _fail(state, WRONG_COUNT, -1, 0, used - state[USED])
        numbers[row, 0], offsets[row + 1] = max(label, 0.0) if binary else label, used
        state[ZERO_LABELS] += binary and label == 0
        state[NEGATIVE_LABELS] += binary and label < 0
        state[POSITION], state[ROWS], state[USED] = _line_end(text, at) + 1, row + 1, used
    return DONE
