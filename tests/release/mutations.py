"""Damage to bytes and to JSON values, and what every refusal must be like."""

import copy

from slotrec.core import SlotrecError

EDGES = [
    0,
    1,
    2,
    3,
    7,
    8,
    127,
    128,
    255,
    256,
    *(2**n - less for n in (15, 16, 24, 28, 31, 32, 58, 63) for less in (0, 1)),
]
VALUES = [None, True, False, "", "x", "../x", "a\0b", "\ud800\x1b", "x" * 300, [], [[]], [0], ["x"], {}, {"x": 1}]
VALUES += [-1, 0, 1, 2, 1000, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, -1e300, float("nan"), float("inf")]


def mutated(rng, data, words=()):
    """One to several changes. `words` are pieces that mean something in the format."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at, size = rng.randint(0, len(data)), rng.choice([0, 1, 1, 2, 4, 8, 40])
        match rng.randrange(11 if words else 7):
            case 0 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at : at + size] = rng.randbytes(size)
            case 2:
                del data[at : at + size if size else None]
            case 3:
                start = rng.randint(0, len(data))
                data[at:at] = data[start : start + size] * rng.choice([1, 1, 2, 30])
            case 4 | 5:
                width = rng.choice([1, 2, 4, 8])
                near = int.from_bytes(data[at : at + width], "little") + rng.choice([-8, -4, -1, 1, 4, 8])
                number = rng.choice([near, near, rng.choice(EDGES), -rng.choice(EDGES)])
                data[at : at + width] = (number % 256**width).to_bytes(width, "little")
            case _:
                data[at : at + rng.choice([0, size])] = rng.choice(words) if words else rng.randbytes(1)
    return bytes(data)


def sometimes(rng, share, data, words=()):
    return mutated(rng, data, words) if rng.random() < share else data


def places_in(value):
    """Each (holder, key) at any depth."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def mutated_json(rng, value):
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        if not (places := list(places_in(value))):
            break
        (holder, key), (other, its_key) = rng.choice(places), rng.choice(places)
        match rng.randrange(7):
            case 0:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[its_key])
            case 2 if isinstance(holder, dict):
                holder[rng.choice([str(its_key), *(v for v in VALUES if isinstance(v, str))])] = holder.pop(key)
            case 2:
                holder.append(copy.deepcopy(holder[key]))
            case 3 if type(holder[key]) is int:
                holder[key] += rng.choice([-8, -1, 1, 8])
            case _:
                holder[key] = copy.deepcopy(rng.choice(VALUES))
    return value


def check_message(message, place=""):
    assert place in message, message
    assert message.replace("\n", "").isprintable() and len(message) < 20_000, ascii(message[:1000])
    assert "MemoryError" not in message, message


def attempt(action, place):
    """What `action` gives, or None if it is refused with a message that names `place`."""
    try:
        return action()
    except SlotrecError as error:
        check_message(str(error), place)
        return None
