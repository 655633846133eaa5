"""The kernel that checks a step's packed ids, against Python's own UTF-8 decoder."""

import random
from itertools import product

import numpy as np
import pytest

from slotwise.planner.compiler import compiled
from slotwise.planner.kernel import address_of, array_at
from slotwise.planner.limits import MAX_ID_LENGTH
from slotwise.planner.requests.delta import count_ids

# Both sides of every boundary in UTF-8's table of well-formed sequences.
EDGE_BYTES = bytes.fromhex("00 01 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ec ed ee ef f0 f1 f3 f4 f5 ff")
CHARACTERS = "\x01a\x7f\x80\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff"


def count_in(data: bytearray):
    return count_ids(array_at(address_of(data), len(data), np.uint8))


def by_python(data):
    try:
        ids = data.decode().split("\0") if data else []
    except UnicodeDecodeError:
        return -1
    return len(ids) if all(0 < len(each) <= MAX_ID_LENGTH for each in ids) else -1


def disagreements(samples):
    count = compiled(count_in)
    return [data.hex() for data in map(bytearray, samples) if count(data) != by_python(data)]


@pytest.mark.parametrize(("data", "count"), [(b"", 0), (b"a\0bc", 2), (b"\0a", -1), (b"a\0", -1), (b"a\0\0b", -1)])
def test_ids_are_separated_by_nul_and_never_empty(data, count):
    assert compiled(count_in)(bytearray(data)) == count


@pytest.mark.parametrize("character", ["a", "\xe9", "\u20ac", "\U0010ffff"], ids=ascii)
@pytest.mark.parametrize(("length", "count"), [(MAX_ID_LENGTH, 2), (MAX_ID_LENGTH + 1, -1)])
@pytest.mark.parametrize("template", ["{}\0b", "b\0{}"], ids=["first", "last"])
def test_the_limit_is_on_each_ids_characters(character, length, count, template):
    assert compiled(count_in)(bytearray(template.format(character * length).encode())) == count


@pytest.mark.parametrize(("values", "length"), [(range(256), 1), (range(256), 2), (EDGE_BYTES, 3), (EDGE_BYTES, 4)])
def test_every_short_sequence(values, length):
    assert disagreements(product(values, repeat=length)) == []


def random_ids(rng):
    lengths = rng.choices([1, 2, 7, MAX_ID_LENGTH - 1, MAX_ID_LENGTH, MAX_ID_LENGTH + 1], k=rng.randint(1, 3))
    data = bytearray("\0".join("".join(rng.choices(CHARACTERS, k=length)) for length in lengths).encode())
    for _ in range(rng.randrange(3)):
        at = rng.randint(0, len(data))
        data[at : at + rng.randrange(2)] = rng.randbytes(rng.randrange(2))
    return data


def test_random_ids_with_bytes_changed_added_or_lost():
    rng = random.Random(0)
    samples = [random_ids(rng) for _ in range(2000)]
    assert set(map(by_python, samples)) >= {-1, 1, 2, 3}
    assert disagreements(samples) == []
