"""Random tables with unusual indexes, and statements that SQLite can answer by searching them."""

TYPES = ("INTEGER", "TEXT", "TEXT COLLATE NOCASE", "TEXT COLLATE RTRIM", "REAL", "NUMERIC", "")
WORDS = ("a", "A", "a ", "ab", "Ab", "aB%", "b", "", "é", "É", "z", "@", "[", "a\0b")
NUMBER_LIKE = ("1", "01", "1.0", " 2", "3e0", "7", "-1")
NUMBERS = (0, 1, 1.0, 2, 2.5, 3, -1, 7, -0.0, 2**53, 2**53 + 1, 2**63 - 1, -(2**63), 1e300)
COLUMNS = ("a", "b", "c", "d")
EXPRESSIONS = (
    "lower({})",
    "length({})",
    "{} + 1",
    "coalesce({}, 0)",
    "CAST({} AS INTEGER)",
    "CAST({} AS TEXT)",
    "json_quote(CAST({} AS REAL)) ->> '$'",
    "CASE WHEN {} > 1 THEN 'x' END",
)
PARTIAL = ("{} IS NOT NULL", "{} = 1", "{} > 'a'", "({} = 2 OR id < 9)")
KEYS = (
    ("id INTEGER PRIMARY KEY", "", ""),
    ("id INTEGER PRIMARY KEY", "", " WITH (shard_key = 'a')"),
    ("id INT PRIMARY KEY", "", ""),
    ("id INT", ", PRIMARY KEY (b, id)", " WITH (shard_key = 'b')"),
    ("id INT", ", PRIMARY KEY (a DESC, id)", " WITHOUT ROWID"),
    ("id INT", "", ""),
)


def literal(value):
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, str):
        return f"CAST(x'{value.encode().hex()}' AS TEXT) || ''" if "\0" in value else f"'{value}'"
    return "NULL" if value is None else repr(value)


class Searches:
    """Makes two tables, `t` and `u`, and a view `v`, and then statements about them."""

    def __init__(self, random, rows, blobs):
        self.random, self.rows, self.blobs, self.params = random, rows, blobs, {}
        # Each index is its terms, each with any collation and direction, and its condition.
        self.indexes = {}

    def chance(self, share):
        return self.random.random() < share

    def value(self):
        pick = self.random.choice
        if self.chance(0.5):
            return pick(pick((WORDS, NUMBER_LIKE, NUMBERS, NUMBERS, (None, *self.blobs))))
        number = self.random.randrange(max(self.rows // 3, 9))
        return pick((number, number, f"w{number}", f"W{number}"))

    def definitions(self):
        for table in "tu":
            key, constraint, options = self.random.choice(KEYS)
            columns = ", ".join(f"{name} {self.random.choice(TYPES)}" for name in COLUMNS)
            generated = f"g {self.random.choice(TYPES)} AS (substr(c, 1, 3))"
            yield f"CREATE TABLE {table} ({key}, {columns}, {generated}{constraint}){options}", ()
            self.indexes[table] = [([("{}id", "", "")], "")]
            for number in range(3):
                yield self._index(table, number), ()
            rows = [[n, *(self.value() for _ in COLUMNS)] for n in range(1, self.rows + 1)]
            self.random.shuffle(rows)
            places = ", ".join(["(?, ?, ?, ?, ?)"] * len(rows))
            values = [value for row in rows for value in row]
            yield f"INSERT OR IGNORE INTO {table} (id, a, b, c, d) VALUES {places}", values
        yield "CREATE VIEW v AS SELECT * FROM t WHERE id <> 3", ()

    def _index(self, table, number):
        terms = []
        for column in self.random.sample([*COLUMNS, "g"], self.random.choice((1, 1, 2, 3))):
            expression = self.random.choice(EXPRESSIONS) if self.chance(0.25) else "{}"
            expression = expression.format("{}" + column)
            collation = self.random.choice(("", "", "", " COLLATE NOCASE", " COLLATE BINARY"))
            collation *= " " not in expression
            terms.append((expression, collation, " DESC" * self.chance(0.3)))
        where = self.random.choice(PARTIAL).format("{}" + self.random.choice(COLUMNS))
        where = where.replace("id", "{}id") * self.chance(0.25)
        self.indexes[table].append((terms, where))
        listed = ", ".join(map("".join, terms))
        sql = f"CREATE INDEX {table}{number} ON {table} ({listed})" + f" WHERE {where}" * bool(
            where
        )
        return sql.replace("{}", "")

    def has_unusual_indexes(self, table):
        indexes = self.indexes[table]
        terms = (term for listed, _ in indexes for term in listed)
        return any(where for _, where in indexes) or any(len(e) > 4 or c for e, c, _ in terms)

    def constant(self, value=...):
        value = self.value() if value is ... else value
        if self.chance(0.5):
            return literal(value)
        name = f"p{len(self.params)}"
        self.params[name] = value
        return f":{name}"

    def _test(self, term, other):
        operand = other() if other and self.chance(0.7) else self.constant()
        return self.random.choice(
            (f"{term} = {operand}", f"{operand} = {term}", f"{term} IS {operand}")
        )

    def _last_test(self, term, other):
        kind = self.random.randrange(8)
        if kind == 0:
            return f"{term} IN ({self.constant()}, {self.constant()}, {self.constant()})"
        if kind == 1:
            return f"{term} BETWEEN {self.constant()} AND {self.constant()}"
        if kind == 2:
            return f"{term} {self.random.choice(('ISNULL', 'IS NOT NULL'))}"
        if kind == 3:
            pattern = self.random.choice(("a%", "A_", "w1%", "W2*", "a*", "1%", "@%", "é%", "z%"))
            term = term.partition(" COLLATE")[0]
            return f"{term} {self.random.choice(('LIKE', 'GLOB'))} {self.constant(pattern)}"
        if kind == 4:
            operand = other() if other and self.chance(0.3) else self.constant()
            return f"{term} {self.random.choice(('<', '<=', '>', '>='))} {operand}"
        return self._test(term, other)

    def search(self, table, alias, outer=None):
        """Return a condition that fits an index, and an order that may follow from it."""
        terms, where = self.random.choice(self.indexes[table])
        other = outer and (lambda: f"{outer}.{self.random.choice(('id', *COLUMNS))}")
        spelled = [expression + collation for expression, collation, _ in terms]
        equal = self.random.randrange(len(terms))
        tests = [self._test(term, other) for term in spelled[:equal]]
        if outer or self.chance(0.8):
            tests.append(self._last_test(spelled[equal], other))
        if equal and self.chance(0.3):
            tests[0] = f"{spelled[0]} IN ({self.constant()}, {self.constant()}, {self.constant()})"
        if len(terms) > equal + 1 and self.chance(0.4):
            row = f"({self.constant()}, {self.constant()})"
            operator = self.random.choice(("<", "<=", ">", ">="))
            tests[equal:] = [f"({spelled[equal]}, {spelled[equal + 1]}) {operator} {row}"]
        if self.chance(0.1):
            listed = f"SELECT {self.random.choice(COLUMNS)} FROM {'tu'[table == 't']}"
            operator = self.random.choice(("IN", "NOT IN"))
            tests.append(f"{{}}{self.random.choice(COLUMNS)} {operator} ({listed})")
        tests += [where] * bool(where and self.chance(0.9))
        if self.chance(0.2):
            tests.append(self._last_test("{}" + self.random.choice(COLUMNS), None))
        backwards = self.chance(0.5)
        order = [
            term + " DESC" * (bool(descending) != backwards)
            for term, (_, _, descending) in list(zip(spelled, terms, strict=True))[equal:]
        ]
        order.append("{}id" + " DESC" * (backwards != self.chance(0.2)))
        texts = (" AND ".join(tests) or "1", ", ".join(order), spelled[equal])
        return [text.replace("{}", f"{alias}.") for text in texts]

    def query(self):
        """Return a query, and whether its order is settled."""
        self.params = {}
        table, kind = self.random.choice("tu"), self.random.randrange(9)
        source = "v" if table == "t" and self.chance(0.2) else table
        where, order, term = self.search(table, "x")
        limit = f"LIMIT {self.random.choice((1, 3, 10))}"
        first = f"FROM {source} x WHERE {where}"
        if kind == 0:
            return f"SELECT * {first}", False
        if kind == 1:
            return f"SELECT * {first} ORDER BY {order} {limit}", True
        if kind == 2:
            # Several values can tie for the extreme, so only what they compare as is asked for.
            extreme = f"SELECT {self.random.choice(('min', 'max'))}({term}) AS m {first}"
            return f"SELECT m < 1, m > 3, lower(m) < 'b', m ISNULL FROM ({extreme})", True
        if kind == 3:
            return f"SELECT EXISTS (SELECT 1 {first})", True
        if kind == 4:
            return f"SELECT x.id {first} OR {self.search(table, 'x')[0]}", False
        other = "tu"[table == "t"]
        if kind == 5:
            column, listed = self.random.choice(COLUMNS), self.random.choice(("id", *COLUMNS))
            inner = f"SELECT x.{listed} {first} ORDER BY {order} {limit}"
            return f"SELECT id FROM {other} WHERE {column} IN ({inner})", False
        joined, inner_order, _ = self.search(other, "y", "x")
        if kind == 6:
            inner = f"SELECT y.id FROM {other} y WHERE {joined} ORDER BY {inner_order} LIMIT 1"
            return f"SELECT x.id, ({inner}) AS found {first} ORDER BY {order} {limit}", True
        join = self.random.choice(("JOIN", "LEFT JOIN"))
        return (
            f"SELECT x.id, y.id FROM {source} x {join} {other} y ON {joined} WHERE {where}",
            False,
        )

    def write(self):
        """Return the table that a write changes, and the write."""
        self.params = {}
        table, kind = self.random.choice("tu"), self.random.randrange(5)
        where, order, _ = self.search(table, "x")
        first = f"SELECT x.id FROM {table} x WHERE {where} ORDER BY {order} LIMIT 3"
        change = f"SET {self.random.choice('cd')} = {self.constant() if kind < 2 else 'a'}"
        if kind == 0:
            return table, f"UPDATE {table} AS x {change} WHERE {where} RETURNING id"
        if kind == 1:
            return table, f"UPDATE {table} {change} WHERE id IN ({first})"
        if kind == 2:
            return table, f"DELETE FROM {table} WHERE id IN ({first}) RETURNING a"
        other = "tu"[table == "t"]
        if kind == 3:
            found = f"SELECT count(*) FROM {other} y WHERE {self.search(other, 'y', 'x')[0]}"
            return table, f"UPDATE {table} AS x SET d = ({found}) WHERE {where}"
        fresh = f"x.id + {self.random.randrange(10**9)}"
        copied = f"SELECT {fresh}, b, a, d, c FROM {table} x WHERE {where} ORDER BY {order} LIMIT 2"
        return other, f"INSERT OR IGNORE INTO {other} (id, a, b, c, d) {copied}"
