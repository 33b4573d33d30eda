// Statements, values and errors, through @libsql/client.

import assert from "node:assert/strict";
import { databaseTest, rows } from "./database.js";

const PEOPLE = "CREATE TABLE people (id INTEGER PRIMARY KEY, name VARCHAR(20) NOT NULL UNIQUE)";

databaseTest("a result has its columns, declared types and rows", async (client) => {
  await client.execute(PEOPLE);
  await client.execute("INSERT INTO people (name) VALUES ('ann'), ('bo')");
  const result = await client.execute("SELECT id, name AS who, id + 1 FROM people ORDER BY id");
  assert.deepEqual(result.columns, ["id", "who", "id + 1"]);
  assert.deepEqual(result.columnTypes, ["INTEGER", "VARCHAR(20)", ""]);
  assert.deepEqual({ ...result.rows[1] }, { id: 2, who: "bo", "id + 1": 3 });
  assert.deepEqual([result.rowsAffected, result.lastInsertRowid], [0, undefined]);
  assert.deepEqual((await client.execute("SELECT id FROM people WHERE 0")).columns, ["id"]);
});

databaseTest("a write gives its count and its rowid", async (client) => {
  await client.execute(PEOPLE);
  const inserted = await client.execute("INSERT INTO people (name) VALUES ('ann'), ('bo')");
  assert.deepEqual([inserted.rowsAffected, inserted.lastInsertRowid], [2, 2n]);
  const last = await client.execute("INSERT INTO people VALUES (4503599627370497, 'cy')");
  assert.equal(last.lastInsertRowid, 2n ** 52n + 1n);
  assert.equal((await client.execute("UPDATE people SET name = upper(name)")).rowsAffected, 3);
  assert.equal((await client.execute("DELETE FROM people WHERE id = 7")).rowsAffected, 0);
  assert.deepEqual(await rows(client, "DELETE FROM people WHERE id = 1 RETURNING name"), [["ANN"]]);
});

const VALUES = {
  null: [null, "null"],
  "the highest integer": [2n ** 63n - 1n, "integer"],
  "the lowest integer": [-(2n ** 63n), "integer"],
  "an integer that a double would round": [2n ** 53n + 1n, "integer"],
  "a real": [0.1 + 0.2, "real"],
  "a whole real": [3, "real"],
  "the largest real": [Number.MAX_VALUE, "real"],
  "the smallest real": [Number.MIN_VALUE, "real"],
  "empty text": ["", "text"],
  "awkward text": ["é😀 \"\\\n\u2028 '; --", "text"],
  "long text": ["ab".repeat(500_000), "text"],
  "a blob of one byte": [Uint8Array.of(255).buffer, "blob"],
  "a blob of two bytes": [Uint8Array.of(0, 251).buffer, "blob"],
  "a blob of every byte": [Uint8Array.from({ length: 768 }, (_, byte) => byte).buffer, "blob"],
};
for (const [name, [value, type]] of Object.entries(VALUES)) {
  databaseTest(
    `${name} comes back as it was stored`,
    async (client) => {
      await client.execute("CREATE TABLE things (value)");
      await client.execute("INSERT INTO things VALUES (?)", [value]);
      assert.deepEqual(await rows(client, "SELECT value, typeof(value) FROM things"), [
        [value, type],
      ]);
    },
    { intMode: "bigint" },
  );
}

databaseTest("infinities and an empty blob can be read", async (client) => {
  assert.deepEqual(await rows(client, "SELECT 9e999, -9e999, x''"), [
    [Infinity, -Infinity, new ArrayBuffer(0)],
  ]);
});

databaseTest("an integer too large for a number is refused, not rounded", async (client) => {
  await assert.rejects(client.execute("SELECT 9007199254740993"), RangeError);
});

databaseTest("arguments are bound by place and by name", async (client) => {
  const bound = async (sql, args) => (await rows(client, { sql, args }))[0];
  assert.deepEqual(await bound("SELECT ?, ?", ["a", "b"]), ["a", "b"]);
  assert.deepEqual(await bound("SELECT :a, @b, $c, :a", { a: 1, b: 2, c: 3 }), [1, 2, 3, 1]);
  assert.deepEqual(await bound("SELECT :a, @b", { ":a": 1, "@b": 2 }), [1, 2]);
  assert.deepEqual(await bound("SELECT ?, ?", [true, new Date(5)]), [1, 5]);
});

databaseTest("a number serves as a key, a limit and an offset", async (client) => {
  await client.execute(PEOPLE);
  for (const id of [1, 2, 3])
    await client.execute("INSERT INTO people VALUES (?, ?)", [id, `${id}`]);
  const page = "SELECT id, typeof(id) FROM people WHERE id >= ? ORDER BY id LIMIT ? OFFSET ?";
  assert.deepEqual(await rows(client, { sql: page, args: [2, 1, 1] }), [[3, "integer"]]);
  const one = "SELECT name FROM people WHERE id = ?";
  assert.deepEqual(await rows(client, { sql: one, args: [2] }), [["2"]]);
});

const FAILURES = [
  ["SELEC 1", "SQLITE_ERROR", 'near "SELEC": syntax error'],
  ["SELECT * FROM absent", "SQLITE_ERROR", "no such table: absent"],
  ["SELECT age FROM people", "SQLITE_ERROR", "no such column: age"],
  ["SELECT abs(-9223372036854775807 - 1)", "SQLITE_ERROR", "integer overflow"],
  ["CREATE TABLE people (a)", "SQLITE_ERROR", "table people already exists"],
  ["COMMIT", "SQLITE_ERROR", "cannot commit - no transaction is active"],
  ["ROLLBACK", "SQLITE_ERROR", "cannot rollback - no transaction is active"],
  ["RELEASE absent", "SQLITE_ERROR", "no such savepoint: absent"],
  [
    "INSERT INTO people VALUES (1, 'bo')",
    "SQLITE_CONSTRAINT",
    "UNIQUE constraint failed: people.id",
  ],
  [
    "INSERT INTO people VALUES (2, 'ann')",
    "SQLITE_CONSTRAINT",
    "UNIQUE constraint failed: people.name",
  ],
  [
    "INSERT INTO people VALUES (2, NULL)",
    "SQLITE_CONSTRAINT",
    "NOT NULL constraint failed: people.name",
  ],
  ["INSERT INTO people VALUES ('x', 'bo')", "SQLITE_MISMATCH", "datatype mismatch"],
  ["INSERT INTO pets VALUES (1, -1)", "SQLITE_CONSTRAINT", "CHECK constraint failed: age >= 0"],
  ["INSERT INTO pets VALUES (7, 1)", "SQLITE_CONSTRAINT", "FOREIGN KEY constraint failed"],
  ["DELETE FROM people", "SQLITE_CONSTRAINT", "people stay"],
];
for (const [sql, code, message] of FAILURES) {
  databaseTest(`${sql} fails with SQLite's code and message`, async (client) => {
    await client.executeMultiple(`
      ${PEOPLE};
      CREATE TABLE pets (owner REFERENCES people, age CHECK (age >= 0));
      CREATE TRIGGER stay BEFORE DELETE ON people BEGIN SELECT RAISE(ABORT, 'people stay'); END;
      INSERT INTO people VALUES (1, 'ann')`);
    await assert.rejects(client.execute(sql), { code, message: `${code}: ${message}` });
  });
}

databaseTest("OR FAIL by itself keeps its earlier rows", async (client) => {
  await client.execute(PEOPLE);
  const insert = "INSERT OR FAIL INTO people (name) VALUES ('ann'), ('ann')";
  await assert.rejects(client.execute(insert), { code: "SQLITE_CONSTRAINT" });
  assert.deepEqual(await rows(client, "SELECT name FROM people"), [["ann"]]);
});

databaseTest("a script stops at its first error, and keeps what came before", async (client) => {
  const script = `${PEOPLE}; -- A comment; with a semicolon.
    INSERT INTO people (name) VALUES ('a;b');; SELECT 1; SELEC; DELETE FROM people`;
  await assert.rejects(client.executeMultiple(script), { code: "SQLITE_ERROR" });
  assert.deepEqual(await rows(client, "SELECT name FROM people"), [["a;b"]]);
});

databaseTest("a script is one connection", async (client) => {
  await client.executeMultiple(`
    ${PEOPLE}; CREATE TABLE notes (id, changed);
    INSERT INTO people VALUES (41, 'ann'), (42, 'bo');
    INSERT INTO notes VALUES (last_insert_rowid(), changes());
    BEGIN; DELETE FROM people; ROLLBACK;
    SAVEPOINT outer_one; DELETE FROM people WHERE id = 41; RELEASE outer_one;
    BEGIN; DELETE FROM notes`);
  assert.deepEqual(await rows(client, "SELECT * FROM notes, people"), [[42, 2, 42, "bo"]]);
});
