"""Temporary objects and attached databases, held against one SQLite."""

import pytest
from connected_twins import connected_twins
from twins import statements_of

SAME_NAMES = """
CREATE TABLE t (id INTEGER PRIMARY KEY, a TEXT UNIQUE, only_main);
CREATE TEMP TABLE t (id INTEGER PRIMARY KEY, a TEXT UNIQUE CHECK (t.a <> ''), only_temp);
CREATE TABLE aux.T (id INTEGER PRIMARY KEY, a TEXT NOT NULL, only_aux);
CREATE TABLE aux.u (id INTEGER PRIMARY KEY, t REFERENCES t ON DELETE CASCADE);
CREATE INDEX aux.i ON t (a) WHERE t.only_aux > 0;
CREATE INDEX i ON t (only_temp);
INSERT INTO main.t VALUES (1, 'main', 10), (2, 'both', 20);
INSERT INTO t VALUES (1, 'temp', 11), (3, 'both', 31);
INSERT INTO aux.t VALUES (1, 'aux', 12), (4, 'both', 42);
INSERT INTO u VALUES (1, 1), (2, 4);
"""
# Each is run after `SAME_NAMES`. A statement may fail, if it fails alike.
SCRIPTS = {
    "lookup": """
        SELECT * FROM t; SELECT * FROM main.t; SELECT * FROM "AUX".t; SELECT * FROM temp.'t';
        SELECT * FROM u; SELECT * FROM main.u; SELECT * FROM aux.none; SELECT * FROM other.t;
        SELECT * FROM temp.none, t; SELECT * FROM aux.kv; SELECT aux.t.none FROM aux.t;
        SELECT aux.t.a, aux.t.id + 1, (SELECT max(id) FROM aux.t), t.a COLLATE nocase FROM aux.t;
        SELECT main.t.a, aux.t.a, temp.t.a || t.only_aux FROM main.t, aux.t, temp.t;
        SELECT t.a FROM main.t, aux.t; SELECT t.none FROM t, u;
        SELECT t.*, x.a FROM t JOIN aux.t x USING (a);
        SELECT * FROM (SELECT t.id + 1, t.a COLLATE nocase, (t.id) FROM t, u);
        SELECT sum(t.id) OVER w FROM t, main.t m WINDOW w AS (ORDER BY t.id);
        SELECT (SELECT t.a FROM aux.t WHERE t.id = main.t.id), t.a FROM main.t;
        SELECT (SELECT t.only_main FROM aux.t) FROM main.t;
        SELECT t.a FROM t UNION SELECT t.a FROM aux.t UNION SELECT t.a FROM main.t ORDER BY t.a;
        WITH t AS (SELECT 7 AS a) SELECT t.a, x.a FROM t, aux.t x;
        WITH c AS (SELECT * FROM t), t AS (SELECT 7) SELECT * FROM c, u;
        SELECT t.z, x.a FROM (SELECT t.a AS z FROM aux.t) t, t x;
        SELECT u.id, t.a FROM (u JOIN t ON t.id = u.t)
            LEFT JOIN main.t m ON m.id IS DISTINCT FROM u.t;
        SELECT * FROM main.t WHERE (id, id) IN u; SELECT * FROM t WHERE (id, id) NOT IN aux.u;
        SELECT u.id, t.a FROM kv RIGHT JOIN (u JOIN t ON t.id = u.t) ON 1;
        SELECT * FROM (u JOIN main.t m ON m.id = u.t) x;
        SELECT * FROM t INDEXED BY i, u WHERE only_temp = 11;
        SELECT value, t.a FROM t, json_each('[1, 2]'); SELECT key FROM kv, t;
    """,
    "writes": """
        INSERT INTO t SELECT id + 10, a, 0 FROM aux.t;
        INSERT INTO t SELECT id + 10, a, 0 FROM aux.t WHERE true
            ON CONFLICT (a) DO UPDATE SET only_temp = t.only_temp + excluded.id
            RETURNING t.a, t.id * 2;
        INSERT INTO aux.t (a) SELECT NULL FROM t; INSERT INTO t (a) SELECT '' FROM u;
        UPDATE aux.t SET a = (SELECT t.a FROM main.t WHERE t.id = aux.t.id) WHERE id = 1
            RETURNING *;
        UPDATE main.t AS m SET only_main = t.only_temp FROM t WHERE t.a = m.a;
        UPDATE OR IGNORE t SET a = (SELECT a FROM main.t WHERE id = 2);
        INSERT INTO u SELECT id + 5, id FROM t;
        DELETE FROM aux.t WHERE t.a IN (SELECT a FROM main.t) AND id > 1;
        CREATE TEMP TABLE keyed (k PRIMARY KEY);
        INSERT INTO keyed (rowid, k) SELECT id, a FROM main.t;
        INSERT INTO keyed (rowid, k) VALUES (1, 'again'); SELECT rowid, * FROM keyed;
        CREATE TABLE aux.n (id INTEGER PRIMARY KEY AUTOINCREMENT); INSERT INTO n SELECT id FROM t;
        SELECT * FROM aux.sqlite_sequence; UPDATE sqlite_sequence SET seq = 90;
        INSERT INTO n DEFAULT VALUES;
    """,
    "definitions": """
        CREATE TABLE aux.t (a); CREATE TABLE IF NOT EXISTS temp.t (a); CREATE TABLE other.t (a);
        CREATE TEMP TABLE main.x (a); CREATE INDEX j ON u (t); CREATE INDEX aux.j ON none (t);
        CREATE VIEW aux.v AS SELECT * FROM main.t; CREATE VIEW v AS SELECT * FROM aux.t;
        CREATE VIEW aux.v AS SELECT t.a || 'x', u.id FROM t JOIN u ON u.t = t.id;
        SELECT * FROM v; SELECT * FROM v, t;
        CREATE VIEW aux.broken AS SELECT * FROM none; SELECT * FROM broken; SELECT * FROM broken, t;
        DROP VIEW broken; DROP VIEW IF EXISTS other.v; DROP TABLE aux.v; DROP TABLE aux.none;
        CREATE TEMP TABLE u AS SELECT u.*, t.a FROM u, main.t;
        CREATE TABLE aux.c AS SELECT * FROM t;
        CREATE TABLE m AS SELECT 1 + t.id FROM aux.t; CREATE TABLE IF NOT EXISTS aux.c AS SELECT 1;
        ALTER TABLE aux.t RENAME TO renamed; ALTER TABLE renamed RENAME a TO b;
        ALTER TABLE t ADD COLUMN more DEFAULT 5; ALTER TABLE c DROP COLUMN a;
        CREATE UNIQUE INDEX one ON t (more); DROP INDEX i; DROP INDEX i; DROP INDEX i;
        DROP TABLE t; SELECT * FROM t; REINDEX aux.renamed; REINDEX; REINDEX aux.none; VACUUM aux;
    """,
    "temporary views and triggers": """
        CREATE TEMP TABLE log (what); CREATE TABLE aux.log (what);
        CREATE TEMP VIEW v AS SELECT m.a, u.id + 1, (SELECT max(t.a) FROM t) FROM main.t m, u;
        SELECT * FROM v; CREATE TEMP TABLE v (a); DROP TABLE v; PRAGMA table_info(v);
        CREATE TEMP TRIGGER watch AFTER INSERT ON main.t
            BEGIN INSERT INTO log VALUES (new.a); UPDATE u SET t = u.t WHERE u.id = 1; END;
        CREATE TRIGGER aux.watch AFTER UPDATE ON u BEGIN INSERT INTO log SELECT t.a FROM t; END;
        CREATE TRIGGER guard BEFORE DELETE ON t BEGIN SELECT RAISE(ABORT, 'kept'); END;
        CREATE TEMP TRIGGER through INSTEAD OF INSERT ON v
            BEGIN INSERT INTO t (a) VALUES (new.a); END;
        INSERT INTO main.t (a) VALUES ('fires'); DELETE FROM t;
        INSERT INTO v (a) VALUES ('by view');
        ALTER TABLE main.t RENAME TO m; INSERT INTO m (a) VALUES ('still fires'); SELECT * FROM v;
        SELECT sql FROM sqlite_temp_master;
        CREATE TEMP VIEW w AS WITH kv AS (SELECT 5 key) SELECT key FROM kv JOIN main.kv USING (key);
        SELECT * FROM w;
        DROP TRIGGER guard; DELETE FROM t WHERE id = 1; DROP TRIGGER temp.guard;
        CREATE TEMP VIEW over_m AS SELECT * FROM m; CREATE TEMP TABLE m AS SELECT * FROM over_m;
        DROP TABLE main.m; SELECT * FROM v; DROP VIEW v;
    """,
    "lists": """
        PRAGMA table_info(t); PRAGMA aux.table_xinfo(t); PRAGMA main.table_info(t);
        PRAGMA foreign_key_list(u); PRAGMA main.table_info(u); PRAGMA other.table_info(t);
        PRAGMA aux.index_list(t); PRAGMA index_info(i); PRAGMA "aux".index_xinfo('i');
        PRAGMA table_list(t); PRAGMA aux.table_list; PRAGMA temp.table_info(kv);
        SELECT * FROM pragma_table_info('t'); SELECT * FROM pragma_table_info('t', 'aux');
        SELECT m.name, c.name FROM aux.sqlite_master m, pragma_table_info(m.name, 'aux') c;
        SELECT pragma_index_list.name FROM pragma_index_list('t');
        SELECT name FROM (SELECT * FROM sqlite_master UNION ALL SELECT * FROM sqlite_temp_master)
            WHERE name <> 'kv';
        SELECT sqlite_master.name, t.a FROM aux.sqlite_master, t;
        SELECT * FROM aux.sqlite_temp_master;
        CREATE TEMP TABLE names AS SELECT name FROM sqlite_master WHERE name <> 'kv';
        INSERT INTO names SELECT name FROM temp.sqlite_master;
        PRAGMA aux.user_version = 3; PRAGMA temp.user_version = 4;
        PRAGMA user_version; PRAGMA aux.user_version; PRAGMA temp.user_version;
        PRAGMA integrity_check; PRAGMA aux.quick_check; PRAGMA integrity_check(u);
        PRAGMA foreign_keys = OFF; INSERT INTO u VALUES (9, 9);
        PRAGMA foreign_key_check; PRAGMA aux.foreign_key_check; PRAGMA foreign_key_check(u);
    """,
    "attaching": """
        ATTACH ':memory:' AS AUX; ATTACH '' AS main; DETACH none; DETACH main;
        ATTACH DATABASE ':mem' || 'ory:' AS "in memory";
        CREATE TABLE "in memory".m AS SELECT * FROM u;
        SELECT * FROM m JOIN t USING (id); SELECT seq, name FROM pragma_database_list;
        DETACH DATABASE 'in memory'; ATTACH '' AS "in memory"; SELECT * FROM m;
        ATTACH '' AS "a.b"; ATTACH '' AS a; CREATE TABLE "a.b".c AS SELECT 1;
        CREATE TABLE a."b.c" AS SELECT 2; SELECT * FROM c, "b.c"; SELECT * FROM "a.b".none, t;
        DETACH aux; SELECT * FROM u; ATTACH 'file:aux.db?mode=ro' AS other; SELECT * FROM other.u;
        DELETE FROM u; DROP TABLE u; PRAGMA other.user_version = 1;
        INSERT INTO t (a) SELECT t FROM u;
    """,
}
QUICK = ("lookup", "temporary views and triggers")


@pytest.fixture
def twins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with connected_twins() as pair:
        pair.attach("aux.db", "aux")
        pair.script(*statements_of(SAME_NAMES))
        yield pair


def run(twins, script):
    for number, sql in enumerate(statements_of(script)):
        # Each node's cached schema is then out of date.
        twins.via = twins.sim.names[number % 3]
        twins.check(sql.strip())


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in SCRIPTS],
)
def test_statements_agree(twins, name):
    run(twins, SCRIPTS[name])
    twins.compare_tables()
    twins.compare_schemas()


@pytest.mark.long
@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
@pytest.mark.parametrize("name", ["definitions", "temporary views and triggers"])
def test_statements_agree_in_a_transaction(twins, name, ending):
    with twins.transaction(ending):
        run(twins, SCRIPTS[name].replace("VACUUM aux;", ""))
        twins.compare_tables()
    twins.compare_tables()
    twins.compare_schemas()


@pytest.mark.long
@pytest.mark.parametrize("mended", [False, True])
def test_deferred_foreign_keys_are_checked_in_each_database(twins, mended):
    for database in ("temp", "aux"):
        twins.script(f"CREATE TABLE {database}.c (t REFERENCES t DEFERRABLE INITIALLY DEFERRED)")
    with twins.transaction():
        twins.script("INSERT INTO aux.c SELECT id FROM main.t", "INSERT INTO c VALUES (2)")
        twins.script("SAVEPOINT s", "DROP TABLE c", "ROLLBACK TO s")
        twins.script("INSERT INTO t (id) VALUES (2)")
        if mended:
            twins.script("INSERT INTO aux.t (id, a) VALUES (2, 'parent')")
    twins.compare_tables()
