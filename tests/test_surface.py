"""The public surface is that of surface.txt, which only ever grows."""

import pytest
import surface


@pytest.fixture(scope="module")
def lines():
    return {line for lines in surface.sections().values() for line in lines}


def test_every_promise_is_kept(lines):
    lost = surface.broken(surface.listed(), lines)
    assert not lost, surface.PROMISE + "\n".join(lost)


def test_all_that_is_public_is_promised(lines):
    added = sorted(lines - set(surface.listed()))
    advice = "Make these internal; or, to keep them for good, describe them and run: python tests/surface.py\n"
    assert not added, advice + "\n".join(added)


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("f(a, b=1)", "f(a, b=1, *, c=(1, 2))", True),
        ("f()", "f(a=None)", True),
        ("f(a, b=1)", "f(a, b=1, *, c)", False),
        ("f(a, b=1)", "f(a, b=10)", False),
        ("f(a, b=1)", "f(a, c=1)", False),
        ("f(a)", "f(a, b)", False),
        ('key = "a" of a | b', 'key = "a" of a | c | b', True),
        ("key", "key = 1", True),
        ("key = 1", "key", False),
        ('key = "a" of a | b', 'key = "a" of a | c', False),
        ('key = "a" of a | b', 'key = "b" of a | b', False),
    ],
)
def test_a_promise_may_grow_and_not_change(old, new, kept):
    assert surface.broken([old], {new}) == ([] if kept else [old])
