import random

import apsw

from quorlite.protocol.items import Item
from quorlite.query.write.entry_file import EntryFile, place_of


def test_the_latest_word_on_each_holder_counts_before_the_sort_and_after():
    chance, file, held = random.Random(0), EntryFile(apsw.Connection(":memory:")), {}
    file.create()
    entries = [Item(table, bytes([key]), key % 3) for table in (7, 8) for key in range(10)]
    rows = [Item(5, bytes([key]), 0) for key in range(3)]
    for _ in range(10):
        changes = [
            (chance.choice(entries), chance.choice(rows), chance.random() < 0.5) for _ in range(40)
        ]
        file.note(changes)
        held |= {(entry, row): holds for entry, row, holds in changes}
        after = place_of(chance.choice(entries))
        expected = [pair for pair in held if held[pair] and place_of(pair[0]) > after]
        expected.sort(key=lambda pair: [*map(place_of, pair)])
        assert list(file.following(after, 7)) == expected[:7]
