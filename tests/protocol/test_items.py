"""The quick ways of sizing rows and encoding keys agree with the plain ones."""

from random import Random

from quorlite.protocol.items import size_of, total_size_of
from quorlite.protocol.key_encoding import encode

COLUMNS = [[1, 2.5, None], ["a", "São", ""], [b"", b"abc"], ["é", 1, b"x", None]]


def test_many_rows_are_sized_as_each_would_be():
    chance = Random(0)
    for shortest in (0, len(COLUMNS)):
        widths = [chance.randint(shortest, len(COLUMNS)) for _ in range(100)]
        rows = [None, *(tuple(map(chance.choice, COLUMNS[:width])) for width in widths)]
        assert total_size_of(rows) == sum(map(size_of, rows))


def test_an_integer_has_the_key_of_the_real_that_equals_it():
    for number in (-1, 0, 1, 12345, 2**53 - 1, 2**53, 2**62):
        assert encode(number) == encode(float(number)) < encode(number + 1)
