// What only a server has: tokens, other URLs, and the clients that use more of Hrana.

import assert from "node:assert/strict";
import { createClient } from "@libsql/client";
import { BatchCond, openHttp } from "@libsql/hrana-client";
import { connect } from "@tursodatabase/serverless";
import { authToken, rows, serverTest } from "./database.js";

serverTest("a wrong token is told so", async (_, { url }) => {
  for (const wrong of [undefined, "wrong"]) {
    const stranger = createClient({ url, authToken: wrong });
    await assert.rejects(stranger.execute("SELECT 1"), { code: "SQLITE_AUTH", message: /token/ });
  }
});

serverTest("a libsql:// URL works, and a ws:// one fails at once", async (_, { url }) => {
  const plain = `${url.replace("http", "libsql")}?tls=0&authToken=${authToken}`;
  assert.deepEqual(await rows(createClient({ url: plain }), "SELECT 1"), [[1]]);
  const socket = createClient({ url: url.replace("http", "ws"), authToken });
  await assert.rejects(socket.execute("SELECT 1"), { code: "HRANA_WEBSOCKET_ERROR" });
  socket.close();
});

serverTest(
  "hrana-client describes, stores SQL, and follows conditions",
  async (client, { url }) => {
    await client.execute("CREATE TABLE notes (id INTEGER PRIMARY KEY, body TEXT)");
    const hrana = openHttp(url, authToken);
    await hrana.getVersion();
    const stream = hrana.openStream();
    const insert = stream.storeSql("INSERT INTO notes (body) VALUES (:body) RETURNING id");
    assert.deepEqual(await stream.describe(insert), {
      paramNames: [":body"],
      columns: [{ name: "id", decltype: "INTEGER" }],
      isExplain: false,
      isReadonly: false,
    });
    const batch = stream.batch();
    const failing = batch.step();
    const failed = assert.rejects(failing.run("SELEC"), { code: "SQLITE_ERROR" });
    const skipped = batch
      .step()
      .condition(BatchCond.ok(failing))
      .run([insert, { body: "no" }]);
    const ran = batch
      .step()
      .condition(BatchCond.error(failing))
      .queryValue([insert, { body: "yes" }]);
    await Promise.all([batch.execute(), failed]);
    assert.deepEqual([await skipped, (await ran).value], [undefined, 1]);
    assert.equal((await stream.queryValue("SELECT last_insert_rowid()")).value, 1);
    hrana.close();
  },
);

serverTest("the serverless driver works through version 3 and cursors", async (client, { url }) => {
  const connection = connect({ url, authToken });
  await connection.exec("CREATE TABLE notes (id INTEGER PRIMARY KEY, body UNIQUE)");
  const insert = await connection.prepare("INSERT INTO notes (body) VALUES (?)");
  assert.equal((await insert.run([Buffer.of(1, 2)])).changes, 1);
  const insertAll = connection.transaction(async (bodies) => {
    for (const body of bodies) await insert.run([body]);
  });
  await insertAll(["a", 2.5]);
  await assert.rejects(insertAll(["b", "a"]), /UNIQUE constraint failed: notes.body/);
  const select = await connection.prepare("SELECT body FROM notes ORDER BY id");
  assert.deepEqual(
    (await select.all()).map((row) => row.body),
    [Buffer.of(1, 2), "a", 2.5],
  );
  await connection.close();
  assert.deepEqual(await rows(client, "SELECT count(*) FROM notes"), [[3]]);
});
