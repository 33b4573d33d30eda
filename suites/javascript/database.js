// Gives each test an empty database: a new file, or the cluster at SUITE_CLUSTER_URL with its tables gone.

import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { createClient } from "@libsql/client";

export const clusterUrl = process.env.SUITE_CLUSTER_URL;
export const authToken = process.env.QUORLITE_TOKEN;

/** Declare a test, which is given a client, and the database's URL with a scratch folder. */
export function databaseTest(name, body, { intMode, skip } = {}) {
  test(name, { skip }, async () => {
    const folder = mkdtempSync(join(tmpdir(), "quorlite-javascript-"));
    const url = clusterUrl ?? `file:${join(folder, "local.db")}`;
    const client = createClient({ url, authToken, intMode });
    try {
      await dropEverything(client);
      await body(client, { url, folder });
    } finally {
      client.close();
      rmSync(folder, { recursive: true });
    }
  });
}

/** Declare a test that has no meaning on a file. */
export function serverTest(name, body) {
  databaseTest(name, body, { skip: !clusterUrl && "it needs a server" });
}

export async function rows(target, statement) {
  return (await target.execute(statement)).rows.map((row) => Array.from(row));
}

async function dropEverything(client) {
  const objects = await rows(
    client,
    "SELECT type, name FROM sqlite_master WHERE type IN ('view', 'table') " +
      "AND name NOT LIKE 'sqlite%' AND name <> 'kv' ORDER BY type DESC",
  );
  await client.migrate(objects.map(([type, name]) => `DROP ${type} "${name}"`));
}
