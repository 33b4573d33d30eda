"""Random queries, each with only one right answer.

SQL leaves open which of several equal values stands for a group, and the order of ties. So a
value that stands for others is made canonical, and an ORDER BY goes on until no tie can show.
"""

import re
from dataclasses import dataclass
from itertools import count

from random_schemas import COLLATIONS, Column, Table

KV = Table("kv", [Column("key", plain=True), Column("value", plain=True)])
JOINS = (*["JOIN"] * 4, *["LEFT JOIN"] * 4, ",", ",", "CROSS JOIN", "RIGHT JOIN", "FULL JOIN")
COMPARISONS = ("=", "=", "==", "<", "<=", ">", ">=", "<>", "IS", "IS NOT", "IS DISTINCT FROM")
PARAMETERS = (1, 2, 3, 1.0, 2.5, "1", "a", "A", None, b"a")
UNARY = (
    *("+{}", "- {}", "({})", "lower({})", "upper({})", "length({})", "typeof({})", "likely({})"),
    *("CAST({} AS TEXT)", "CAST({} AS INTEGER)", "CAST({} AS NUMERIC)", "CAST({} AS REAL)"),
    *("({} % 3)", "({} + 1)", "({} * 2)", "({} || '')", "substr(quote({}), 1, 2)"),
    "(CASE WHEN json_valid(CAST({0} AS TEXT)) THEN CAST({0} AS TEXT) ->> '$.k' END)",
    "json_array(quote({}))",
)
BINARY = ("({} + {})", "({} || {})", "coalesce({}, {})", "nullif({}, {})", "max({}, {})")


@dataclass
class Term:
    sql: str
    plain: bool = False

    @property
    def canonical(self):
        if self.plain:
            return self
        cases = "WHEN 'text' THEN lower(rtrim({0})) WHEN 'integer' THEN {0} + 0.0 ELSE {0}"
        return Term(f"CASE typeof({{0}}) {cases} END".format(self.sql), True)


@dataclass
class Query:
    sql: str
    results: list[Term]
    ordered: bool = False

    def as_table(self, name):
        return Table(name, [Column(f"r{n}", term.plain) for n, term in enumerate(self.results)])


class QueryMaker:
    """Makes one statement. `params` are the values of the parameters that it has."""

    def __init__(self, dice, tables, parameters=True):
        self.dice = dice
        self.tables = list(tables)
        self.params = {}
        self._takes_parameters = parameters
        self._numbers = count()
        # Many statements are kept simple, since only those are joined and grouped on the nodes.
        self._subqueries_left = dice.pick((0, 0, 0, 1, 1, 2, 3))

    def statement(self):
        dice, prefix = self.dice, ""
        if self._nests(0.2):
            common = self.query()
            self.tables += [common.as_table("w")] * 2
            prefix = f"WITH w AS {dice.maybe(0.3, 'MATERIALIZED ')}({common.sql}) "
        elif self._nests(0.05):
            table = dice.pick(self.tables)
            first, second = (dice.pick(table.columns).name for _ in range(2))
            step = f"SELECT quote(x.{second}) FROM {table.name} x, w WHERE quote(x.{first}) = w.r0"
            self.tables += [Table("w", [Column("r0")])] * 2
            prefix = f"WITH RECURSIVE w (r0) AS (SELECT '1' UNION {step}) "
        query = self.query()
        query.sql = prefix + query.sql
        return query

    def query(self, outer=(), width=None):
        dice, width = self.dice, width or self.dice.between(1, 3)
        if not self._nests(0.12):
            return self._select(outer, width)
        operator = dice.pick(("UNION ALL", "UNION", "INTERSECT", "EXCEPT"))
        arms = [self._select(outer, width, arm=operator) for _ in range(2)]
        sql = f" {operator} ".join(arm.sql for arm in arms)
        ordered = operator != "UNION ALL" and dice.chance(0.5)
        if ordered:
            sql += f" ORDER BY {', '.join(str(n + 1) for n in range(width))}{self._limit()}"
        return Query(sql, [Term(f"r{n}") for n in range(width)], ordered)

    def constant(self):
        if self._takes_parameters and self.dice.chance(0.15):
            return self._parameter(self.dice.pick(PARAMETERS))
        return self.dice.literal()

    def expression(self, scope, depth=2):
        dice = self.dice
        if depth == 0 or dice.chance(0.6):
            return dice.pick(scope)
        if self._nests(0.25):
            return Term(f"({self._select(scope, 1, scalar=True).sql})")
        one, other = (self.expression(scope, depth - 1).sql for _ in range(2))
        if dice.chance(0.6):
            return Term(dice.pick(UNARY).format(one))
        if dice.chance(0.2):
            return Term(f"({one} COLLATE {dice.pick(COLLATIONS)})")
        if dice.chance(0.3):
            return Term(f"CASE WHEN {self.condition(scope, 0)} THEN {one} ELSE {other} END")
        return Term(dice.pick(BINARY).format(one, dice.pick((other, dice.literal()))))

    def condition(self, scope, depth=1):
        dice = self.dice
        left, negation = self.expression(scope, depth).sql, dice.maybe(0.3, "NOT ")
        if self._nests(0.5):
            if dice.chance(0.4):
                return f"{negation}EXISTS ({self.query(scope).sql})"
            if dice.chance(0.1):
                return f"({left}, {dice.pick(scope).sql}) {negation}IN ({self.query((), 2).sql})"
            return f"{left} {negation}IN ({self.query(scope * dice.chance(0.3), 1).sql})"
        kind = dice.between(0, 11)
        if kind == 0 and depth:
            one, other = (self.condition(scope, depth - 1) for _ in range(2))
            return dice.pick(("({} OR {})", "NOT ({} AND {})", "({} AND {})")).format(one, other)
        if kind <= 2:
            listed = ", ".join(self.constant() for _ in range(dice.between(0, 6)))
            return f"{left} {negation}IN ({listed})"
        if kind == 3:
            return f"{left} {dice.pick(('IS NULL', 'NOTNULL', 'IS NOT TRUE', 'NOT NULL'))}"
        if kind == 4:
            return f"{left} {negation}BETWEEN {self.constant()} AND {self.constant()}"
        if kind == 5:
            return f"{left} {negation}{dice.pick(('LIKE', 'GLOB'))} {self.constant()}"
        sides = [left, self.expression(scope, depth).sql if kind <= 7 else self.constant()]
        dice.random.shuffle(sides)
        return f" {dice.pick(COMPARISONS)} ".join(sides)

    def equality(self, one, other):
        left, right = self.dice.pick(one).sql, self.dice.pick(other)
        if self.dice.chance(0.2):
            # The first columns are often the shard keys, and such tables are joined in place.
            left, right = one[0].sql, other[0]
        namesakes = [t for t in other if t.sql.split(".")[-1] == left.split(".")[-1]]
        sides = [left, (namesakes[0] if namesakes and self.dice.chance(0.5) else right).sql]
        self.dice.random.shuffle(sides)
        return f" {self.dice.pick(('=',) * 12 + ('IS', '<', '= +'))} ".join(sides)

    def source(self):
        """An item of a FROM clause, and its columns."""
        alias = f"x{next(self._numbers)}"
        if self._nests(0.15):
            inner = self.query()
            table = inner.as_table(f"({inner.sql})")
        else:
            table = KV if self.dice.chance(0.06) else self.dice.pick(self.tables)
        return f"{table.name} {alias}", terms_of(table, alias)

    def ordering(self, scope, results):
        """Terms that leave ties only between identical results."""
        dice = self.dice
        names = [*(f"r{n}" for n in range(len(results))), str(len(results))]
        terms = [
            (self.expression(scope, 1).sql if scope and dice.chance(0.6) else dice.pick(names))
            + dice.maybe(0.1, f" COLLATE {dice.pick(COLLATIONS)}")
            + dice.maybe(0.4, " DESC")
            + dice.maybe(0.15, f" NULLS {dice.pick(('FIRST', 'LAST'))}")
            for _ in range(dice.between(1, 2))
        ]
        for place, term in enumerate(results, 1):
            terms.append(str(place) if term.plain else f"quote({term.sql}) COLLATE BINARY")
        return " ORDER BY " + ", ".join(terms)

    def _nests(self, probability):
        nests = self._subqueries_left > 0 and self.dice.chance(probability)
        self._subqueries_left -= nests
        return nests

    def _parameter(self, value):
        name = f"v{len(self.params)}"
        self.params[name] = value
        return f":{name}"

    def _limit(self):
        rows, skipped = (
            self.dice.pick((0, 1, 1, 2, 3, 3, 5, 8, -1)),
            self.dice.pick((0, 1, 2, 4, -1)),
        )
        if self._takes_parameters and self.dice.chance(0.2):
            rows = self._parameter(rows)
        forms = ("", " LIMIT {0}", " LIMIT {0}", " LIMIT {0} OFFSET {1}", " LIMIT {1}, {0}")
        return self.dice.pick(forms).format(rows, skipped)

    def _from(self, most):
        dice = self.dice
        sql, scope = self.source()
        conditions = []
        for _ in range(min(most - 1, dice.pick((0, 0, 1, 1, 1, 2)))):
            join, (source, columns) = dice.pick(JOINS), self.source()
            if dice.chance(0.05):
                other, more = self.source()
                source = f"({source} LEFT JOIN {other} ON {self.equality(columns, more)})"
                columns += more
            shared = sorted(_names(columns) & _names(scope))
            if join == ",":
                sql += f", {source}"
                conditions.append(self.equality(scope, columns))
            elif shared and dice.chance(0.15):
                name = dice.pick(shared)
                sql += f" {join} {source} USING ({name})"
                columns += [Term(name)] * 3
            elif dice.chance(0.03):
                sql += f" NATURAL {join} {source}"
            else:
                on = [self.equality(scope, columns) for _ in range(1 + dice.chance(0.1))]
                if dice.chance(0.35):
                    on.append(self.condition(dice.pick((scope, columns, scope + columns))))
                sql += f" {join} {source} ON {' AND '.join(on)}"
            scope = scope + columns
        if self._nests(0.05):
            alias = f"x{next(self._numbers)}"
            sql += f", json_each(json_array(1, quote({dice.pick(scope).sql}))) {alias}"
            scope = [*scope, Term(f"{alias}.value")]
        if dice.chance(0.4):
            names = [term.sql.split(".")[-1] for term in scope]
            scope = [
                Term(name, term.plain) if names.count(name) == 1 and name[0] != "r" else term
                for name, term in zip(names, scope, strict=True)
            ]
        return sql, scope, conditions

    def _aggregate(self, scope):
        dice, argument = self.dice, self.expression(scope, 1)
        function = dice.pick(("count", "count", "sum", "total", "avg", "min", "max"))
        distinct, sql = dice.maybe(0.2, "DISTINCT "), argument.sql
        if function == "count" and not distinct and dice.chance(0.5):
            sql = "*"
        elif function in ("sum", "total", "avg") and (dice.huge or distinct or "(" in sql):
            sql = f"CAST({sql} AS INTEGER) % 100"
        call = f"{function}({distinct}{sql})"
        if dice.chance(0.05):
            call += f" FILTER (WHERE {self.condition(scope, 0)})"
        if function in ("min", "max"):
            return Term(call, argument.plain).canonical
        return Term(f"round({call} * 64)" if function == "avg" else call, function != "sum")

    def _window(self, scope):
        dice = self.dice
        function = dice.pick(("rank()", "dense_rank()", "count(*)", "count({})", "max(quote({}))"))
        partition = dice.maybe(0.6, f"PARTITION BY {dice.pick(scope).sql} ")
        call = function.format(dice.pick(scope).sql)
        return Term(f"{call} OVER ({partition}ORDER BY {dice.pick(scope).sql})", True)

    def _select(self, outer, width, arm=None, scalar=False):
        dice = self.dice
        sources, scope, conditions = self._from(2 if outer else 3)
        if outer and dice.chance(0.85):
            conditions.append(self.equality(outer, scope))
        visible = scope + list(outer) * dice.chance(0.3)
        conditions += [self.condition(visible) for _ in range(dice.pick((0, 0, 0, 1, 1, 2)))]
        rest = f" FROM {sources}" + (f" WHERE {' AND '.join(conditions)}" if conditions else "")
        distinct = dice.chance(0.12)
        if dice.chance(0.4):
            keys = [self.expression(scope, 1) for _ in range(dice.pick((0, 1, 1, 2)))]
            results = [
                dice.pick(keys).canonical if keys and dice.chance(0.4) else self._aggregate(scope)
                for _ in range(width)
            ]
            if keys:
                spelled = {
                    term.sql: (term.sql, f"r{n}", str(n + 1)) for n, term in enumerate(results)
                }
                terms = (dice.pick(spelled.get(key.sql, [key.sql])) for key in keys)
                rest += f" GROUP BY {', '.join(terms)}"
            if dice.chance(0.15):
                subject = dice.pick(("r0", self._aggregate(scope).sql))
                rest += f" HAVING {subject} {dice.pick(COMPARISONS)} {self.constant()}"
            scope = []
        else:
            results = [
                self._window(scope) if dice.chance(0.04) else self.expression(scope)
                for _ in range(width)
            ]
        if distinct or arm not in (None, "UNION ALL"):
            results, scope = [term.canonical for term in results], []
        ordered = scalar or (not arm and dice.chance(0.5))
        if ordered:
            rest += self.ordering(scope, results) + (" LIMIT 1" if scalar else self._limit())
        items = ", ".join(
            f"{term.sql} {dice.maybe(0.8, 'AS ')}r{n}" for n, term in enumerate(results)
        )
        return Query(f"SELECT {'DISTINCT ' * distinct}{items}{rest}", results, ordered)

    def listing(self):
        """A SELECT that leaves the naming of its columns to SQLite."""
        sources, scope, conditions = self._from(3)
        conditions.append(self.condition(scope))
        star = self.dice.pick(("*", re.findall(r"x\d+", sources)[-1] + ".*"))
        items = self.dice.some([star, *(self.expression(scope).sql for _ in range(3))], 3)
        return Query(
            f"SELECT {', '.join(items)} FROM {sources} WHERE {' AND '.join(conditions)}", []
        )


def terms_of(table, alias):
    terms = [Term(f"{alias}.{column.name}", column.plain) for column in table.columns]
    return terms + [Term(f"{alias}.rowid", True)] * table.columns[0].is_rowid


def _names(terms):
    return {term.sql.split(".")[-1] for term in terms} - {"rowid"}
