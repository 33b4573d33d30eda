// Batches, transactions and migrations, through @libsql/client.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { databaseTest, rows, serverTest } from "./database.js";

const ACCOUNTS = `
  CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INT CHECK (balance >= 0));
  INSERT INTO accounts VALUES (1, 100), (2, 100)`;
const add = (id, by) => ({
  sql: "UPDATE accounts SET balance = balance + ? WHERE id = ?",
  args: [by, id],
});
const balances = async (target) =>
  (await rows(target, "SELECT balance FROM accounts ORDER BY id")).flat();

for (const mode of ["write", "deferred"]) {
  databaseTest(`a ${mode} batch gives each statement's result`, async (client) => {
    await client.executeMultiple(ACCOUNTS);
    const results = await client.batch(
      [
        add(1, -5),
        "INSERT INTO accounts (balance) VALUES (5)",
        "SELECT last_insert_rowid(), sum(balance) FROM accounts",
      ],
      mode,
    );
    assert.deepEqual(
      results.map((result) => result.rowsAffected),
      [1, 1, 0],
    );
    assert.equal(results[1].lastInsertRowid, 3n);
    assert.deepEqual(Array.from(results[2].rows[0]), [3, 200]);
    assert.deepEqual(await balances(client), [95, 100, 5]);
  });

  databaseTest(
    `a ${mode} batch that fails names the statement, and writes nothing`,
    async (client) => {
      await client.executeMultiple(ACCOUNTS);
      await assert.rejects(client.batch([add(1, 500), add(2, -500), add(1, 1)], mode), {
        code: "SQLITE_CONSTRAINT",
        statementIndex: 1,
      });
      assert.deepEqual(await balances(client), [100, 100]);
    },
  );

  databaseTest(`a ${mode} transaction is hidden until it commits`, async (client) => {
    await client.executeMultiple(ACCOUNTS);
    const transaction = await client.transaction(mode);
    await transaction.execute(add(1, -5));
    await transaction.batch([add(2, 2), add(2, 3)]);
    assert.deepEqual(await balances(transaction), [95, 105]);
    assert.deepEqual(await balances(client), [100, 100]);
    await transaction.commit();
    assert.deepEqual(await balances(client), [95, 105]);
  });
}

databaseTest("a batch may be empty, or long", async (client) => {
  await client.executeMultiple(ACCOUNTS);
  assert.deepEqual(await client.batch([], "write"), []);
  const insert = ["INSERT INTO accounts (balance) VALUES (?)", [1]];
  const results = await client.batch(Array(1000).fill(insert), "write");
  assert.equal(results.at(-1).lastInsertRowid, 1002n);
  assert.deepEqual(await rows(client, "SELECT sum(balance) FROM accounts"), [[1200]]);
});

databaseTest("a batch of one OR FAIL keeps none of its rows", async (client) => {
  await client.executeMultiple(ACCOUNTS);
  const insert = "INSERT OR FAIL INTO accounts VALUES (3, 1), (4, -1)";
  await assert.rejects(client.batch([insert], "write"), { code: "SQLITE_CONSTRAINT" });
  assert.deepEqual(await balances(client), [100, 100]);
});

databaseTest("a read batch and a read transaction can read", async (client) => {
  await client.executeMultiple(ACCOUNTS);
  const [result] = await client.batch(["SELECT count(*) AS n FROM accounts"], "read");
  assert.equal(result.rows[0].n, 2);
  const transaction = await client.transaction("read");
  assert.deepEqual(await balances(transaction), [100, 100]);
  await transaction.commit();
});

for (const ending of ["rollback", "close"]) {
  databaseTest(`${ending}() undoes a transaction, and frees its rows`, async (client) => {
    await client.executeMultiple(ACCOUNTS);
    const transaction = await client.transaction("write");
    await transaction.executeMultiple("DELETE FROM accounts; CREATE TABLE other (a)");
    await transaction[ending]();
    await client.execute(add(1, 1));
    assert.deepEqual(await balances(client), [101, 100]);
    await assert.rejects(client.execute("SELECT * FROM other"), /no such table/);
  });
}

databaseTest("a statement that fails leaves its transaction open", async (client) => {
  await client.executeMultiple(ACCOUNTS);
  const transaction = await client.transaction("write");
  await transaction.execute(add(1, 1));
  await assert.rejects(transaction.execute(add(2, -500)), { code: "SQLITE_CONSTRAINT" });
  await assert.rejects(transaction.execute("SELEC"), { code: "SQLITE_ERROR" });
  await assert.rejects(transaction.execute("BEGIN"), /within a transaction/);
  await transaction.commit();
  assert.deepEqual(await balances(client), [101, 100]);
});

databaseTest("nothing commits after OR ROLLBACK", async (client) => {
  await client.executeMultiple(ACCOUNTS);
  const transaction = await client.transaction("write");
  await transaction.execute(add(1, 1));
  await assert.rejects(transaction.execute("INSERT OR ROLLBACK INTO accounts VALUES (1, 1)"), {
    code: "SQLITE_CONSTRAINT",
  });
  await assert.rejects(transaction.execute(add(2, 1)), { code: "TRANSACTION_CLOSED" });
  await assert.rejects(transaction.commit(), { code: "TRANSACTION_CLOSED" });
  assert.deepEqual(await balances(client), [100, 100]);
});

const FAMILY = `
  CREATE TABLE parents (id INTEGER PRIMARY KEY);
  CREATE TABLE children (parent REFERENCES parents ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED);
  INSERT INTO parents VALUES (1); INSERT INTO children VALUES (1)`;

databaseTest("a deferred foreign key is checked at the commit", async (client) => {
  await client.executeMultiple(FAMILY);
  await client.batch(["INSERT INTO children VALUES (2)", "INSERT INTO parents VALUES (2)"]);
  await assert.rejects(client.batch(["INSERT INTO children VALUES (3)"]), /FOREIGN KEY/);
  assert.deepEqual(await rows(client, "SELECT * FROM children ORDER BY 1"), [[1], [2]]);
});

databaseTest("migrate() keeps the children of a table that it rebuilds", async (client) => {
  await client.executeMultiple(FAMILY);
  await client.migrate([
    "PRAGMA foreign_keys = ON",
    "CREATE TABLE new_parents (id INTEGER PRIMARY KEY, name)",
    "INSERT INTO new_parents SELECT id, NULL FROM parents",
    "DROP TABLE parents",
    "ALTER TABLE new_parents RENAME TO parents",
  ]);
  assert.deepEqual(await rows(client, "SELECT * FROM children"), [[1]]);
  await client.execute("DELETE FROM parents");
  assert.deepEqual(await rows(client, "SELECT * FROM children"), []);
});

serverTest("a read transaction keeps its snapshot, and cannot write", async (client) => {
  await client.executeMultiple(ACCOUNTS);
  const transaction = await client.transaction("read");
  assert.deepEqual(await balances(transaction), [100, 100]);
  await client.execute(add(1, 1));
  await assert.rejects(transaction.execute(add(2, 1)), { code: "SQLITE_READONLY" });
  assert.deepEqual(await balances(transaction), [100, 100]);
  await transaction.commit();
  await assert.rejects(client.batch([add(2, 1)], "read"), { code: "SQLITE_READONLY" });
});

serverTest("batches that cross each other all commit, each once", async (client) => {
  await client.executeMultiple(ACCOUNTS);
  const transfer = (from, to, amount) =>
    client.batch(
      ["SELECT sum(balance) FROM accounts", add(from, -amount), add(to, amount)],
      "write",
    );
  await Promise.all(
    Array.from({ length: 20 }, (_, turn) => (turn % 2 ? transfer(1, 2, 3) : transfer(2, 1, 1))),
  );
  assert.deepEqual(await balances(client), [80, 120]);
});

serverTest("a transaction that loses a conflict can neither go on nor commit", async (client) => {
  await client.executeMultiple(ACCOUNTS);
  const transaction = await client.transaction("deferred");
  await balances(transaction);
  await client.execute(add(1, 1));
  await assert.rejects(transaction.execute(add(1, -5)), { code: "SQLITE_BUSY" });
  await assert.rejects(transaction.execute(add(2, 5)), { code: "SQLITE_BUSY" });
  await assert.rejects(transaction.commit(), { code: "SQLITE_BUSY" });
  assert.deepEqual(await balances(client), [101, 100]);
});

serverTest("the manual's loop loses no update", async (client) => {
  const manual = readFileSync(new URL("../../docs/javascript.md", import.meta.url), "utf8");
  const [source] = manual.match(/^async function inTransaction[^]*?^}/m);
  const inTransaction = new Function(`return ${source}`)();
  await client.executeMultiple(ACCOUNTS);
  const increment = async (transaction) => {
    const [[balance]] = await rows(transaction, "SELECT balance FROM accounts WHERE id = 1");
    await transaction.execute(`UPDATE accounts SET balance = ${balance + 1} WHERE id = 1`);
  };
  await Promise.all([1, 2, 3].map(() => inTransaction(client, increment, 50)));
  assert.deepEqual(await balances(client), [103, 100]);
});
