// drizzle-kit's generate, migrate, push and pull, run as commands, and Drizzle's own migrator.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { appendFileSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { drizzle } from "drizzle-orm/libsql";
import { migrate } from "drizzle-orm/libsql/migrator";
import { authToken, clusterUrl, databaseTest, rows } from "./database.js";

const MODULES = join(import.meta.dirname, "node_modules");

// The second version adds a check to both parents, which takes a rebuild of each.
// The third changes a column in place.
const schemaOf = (version) => `
  import { sql } from "drizzle-orm";
  import { check, index, integer, sqliteTable, text } from "drizzle-orm/sqlite-core";
  const checks = (name) => (t) => ${version} > 1 ? [check(name, sql\`\${t.id} > 0\`)] : [];
  export const users = sqliteTable("users", {
    id: integer().primaryKey({ autoIncrement: true }),
    name: text().notNull().unique(),
  }, checks("user_id"));
  export const topics = sqliteTable("topics", { id: integer().primaryKey() }, checks("topic_id"));
  export const posts = sqliteTable("posts", {
    id: integer().primaryKey(),
    author: integer().references(() => users.id, { onDelete: "cascade" }),
    topic: integer().references(() => topics.id, { onDelete: "cascade" }),
    ...(${version} > 1 ? { title: text().default("none") } : {}),
    ...(${version} > 2 ? { title: text().notNull().default("new") } : {}),
  }, (t) => [index("by_author").on(t.author)]);`;
const ROWS = `
  INSERT INTO users (name) VALUES ('ann'); INSERT INTO topics VALUES (1);
  INSERT INTO posts (author, topic) VALUES (1, 1)`;

/** Declare a test, which is given a function that runs drizzle-kit on a version of the schema. */
function kitTest(name, body) {
  databaseTest(name, async (client, { url, folder }) => {
    const dbCredentials = { url, authToken };
    const config = { dialect: "turso", schema: "schema.js", out: "out", dbCredentials };
    writeFileSync(join(folder, "drizzle.config.json"), JSON.stringify(config));
    symlinkSync(MODULES, join(folder, "node_modules"));
    const kit = async (version, ...words) => {
      writeFileSync(join(folder, "schema.js"), schemaOf(version));
      const command = [join(MODULES, "drizzle-kit", "bin.cjs"), ...words];
      const options = { cwd: folder, timeout: 60_000 };
      const { stdout, stderr } = await promisify(execFile)(process.execPath, command, options);
      return stdout + stderr;
    };
    await body(client, kit, join(folder, "out"));
  });
}

async function assertRebuiltWithItsRows(client) {
  assert.deepEqual(await rows(client, "SELECT * FROM posts"), [[1, 1, 1, "none"]]);
  await assert.rejects(client.execute("INSERT INTO topics VALUES (-1)"), /CHECK/);
  await assert.rejects(client.execute("INSERT INTO users VALUES (-1, 'bo')"), /CHECK/);
  await client.execute("DELETE FROM users");
  assert.deepEqual(await rows(client, "SELECT * FROM posts"), []);
}

kitTest(
  "generate and migrate rebuild two parents, and keep their children",
  async (client, kit) => {
    await kit(1, "generate");
    await kit(1, "migrate");
    await client.executeMultiple(ROWS);
    await kit(2, "generate");
    await kit(2, "migrate");
    await kit(2, "migrate");
    assert.deepEqual(await rows(client, "SELECT count(*) FROM __drizzle_migrations"), [[2]]);
    await assertRebuiltWithItsRows(client);
  },
);

kitTest("a migration changes a column's default and makes it NOT NULL", async (client, kit) => {
  await kit(2, "generate");
  await kit(2, "migrate");
  await client.executeMultiple(ROWS);
  await kit(3, "generate");
  await kit(3, "migrate");
  await client.execute("INSERT INTO posts (author) VALUES (1)");
  assert.deepEqual(await rows(client, "SELECT title FROM posts ORDER BY id"), [["none"], ["new"]]);
  await assert.rejects(client.execute("INSERT INTO posts (title) VALUES (NULL)"), /NOT NULL/);
});

kitTest("a migration that fails leaves nothing behind", async (client, kit, migrationsFolder) => {
  await kit(1, "generate");
  const [file] = readdirSync(migrationsFolder).filter((name) => name.endsWith(".sql"));
  appendFileSync(join(migrationsFolder, file), "--> statement-breakpoint\nSELECT * FROM absent;");
  await assert.rejects(migrate(drizzle(client), { migrationsFolder }), /no such table: absent/);
  const left = "SELECT name FROM sqlite_master WHERE name IN ('users', 'topics', 'posts')";
  assert.deepEqual(await rows(client, left), []);
  assert.deepEqual(await rows(client, "SELECT * FROM __drizzle_migrations"), []);
});

kitTest("push makes and changes the schema, and never offers to drop kv", async (client, kit) => {
  const key = "SELECT value FROM kv WHERE key = 'pushed'";
  if (clusterUrl) await client.execute("REPLACE INTO kv (key, value) VALUES ('pushed', '1')");
  const first = await kit(1, "push", "--verbose");
  assert.match(first, /Changes applied/);
  await client.executeMultiple(ROWS);
  assert.match(await kit(1, "push", "--verbose"), /No changes detected/);
  const second = await kit(2, "push", "--verbose");
  assert.match(second, /Changes applied/);
  assert.doesNotMatch(first + second, /\bkv\b/);
  await assertRebuiltWithItsRows(client);
  if (clusterUrl) assert.deepEqual(await rows(client, key), [["1"]]);
});

kitTest("pull finds the tables, their keys and their indexes", async (client, kit, out) => {
  await kit(1, "push");
  await kit(1, "pull");
  const { tables } = JSON.parse(readFileSync(join(out, "meta", "0000_snapshot.json")));
  assert.deepEqual(Object.keys(tables).sort(), ["posts", "topics", "users"]);
  assert.deepEqual(Object.keys(tables.posts.indexes), ["by_author"]);
  assert.deepEqual(
    Object.values(tables.posts.foreignKeys).map((key) => key.onDelete),
    ["cascade", "cascade"],
  );
  assert.equal(tables.users.columns.id.autoincrement, true);
});
