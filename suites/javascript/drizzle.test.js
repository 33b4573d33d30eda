// Drizzle's queries and transactions.

import assert from "node:assert/strict";
import { count, desc, eq, gt, relations, sql, TransactionRollbackError } from "drizzle-orm";
import { drizzle } from "drizzle-orm/libsql";
import { blob, integer, real, sqliteTable, text } from "drizzle-orm/sqlite-core";
import { databaseTest } from "./database.js";

const users = sqliteTable("users", {
  id: integer().primaryKey({ autoIncrement: true }),
  name: text().notNull().unique(),
  admin: integer({ mode: "boolean" }).default(false),
  joined: integer({ mode: "timestamp_ms" }),
  tags: text({ mode: "json" }),
  photo: blob({ mode: "buffer" }),
  points: blob({ mode: "bigint" }),
  score: real(),
});
const posts = sqliteTable("posts", {
  id: integer().primaryKey(),
  author: integer(),
  title: text(),
});
const schema = {
  users,
  posts,
  usersRelations: relations(users, ({ many }) => ({ posts: many(posts) })),
  postsRelations: relations(posts, ({ one }) => ({
    user: one(users, { fields: [posts.author], references: [users.id] }),
  })),
};

function drizzleTest(name, body) {
  databaseTest(name, async (client) => {
    await client.executeMultiple(`
      CREATE TABLE users (id integer PRIMARY KEY AUTOINCREMENT, name text NOT NULL UNIQUE,
        admin integer DEFAULT false, joined integer, tags text, photo blob, points blob, score real);
      CREATE TABLE posts (id integer PRIMARY KEY, author REFERENCES users ON DELETE CASCADE, title);
      INSERT INTO users (name) VALUES ('ann'), ('bo');
      INSERT INTO posts VALUES (1, 1, 'first'), (2, 1, 'second')`);
    await body(drizzle(client, { schema }));
  });
}

const names = async (db) => (await db.select().from(users).orderBy(users.id)).map((u) => u.name);

drizzleTest("each kind of column comes back as it was given", async (db) => {
  const given = {
    name: "cy",
    admin: true,
    joined: new Date(1_800_000_000_123),
    tags: { likes: ["é", 1] },
    photo: Buffer.of(0, 255),
    points: 2n ** 80n,
    score: 1.5,
  };
  assert.deepEqual(await db.insert(users).values(given).returning(), [{ id: 3, ...given }]);
  assert.deepEqual(await db.select().from(users).where(eq(users.id, 3)).get(), { id: 3, ...given });
});

drizzleTest("joins, groups and prepared statements", async (db) => {
  const totals = await db
    .select({ name: users.name, posts: count(posts.id) })
    .from(users)
    .leftJoin(posts, eq(posts.author, users.id))
    .groupBy(users.id)
    .orderBy(desc(count(posts.id)));
  assert.deepEqual(totals, [
    { name: "ann", posts: 2 },
    { name: "bo", posts: 0 },
  ]);
  const after = db
    .select()
    .from(posts)
    .where(gt(posts.id, sql.placeholder("id")))
    .prepare();
  assert.deepEqual(await after.all({ id: 1 }), [{ id: 2, author: 1, title: "second" }]);
});

drizzleTest("relational queries", async (db) => {
  const found = await db.query.users.findMany({
    columns: { name: true },
    orderBy: users.id,
    with: { posts: { columns: { title: true }, orderBy: desc(posts.id), limit: 1 } },
  });
  assert.deepEqual(found, [
    { name: "ann", posts: [{ title: "second" }] },
    { name: "bo", posts: [] },
  ]);
  assert.equal((await db.query.posts.findFirst({ with: { user: true } })).user.name, "ann");
});

drizzleTest("upserts, cascades and errors", async (db) => {
  const upsert = { target: users.name, set: { score: 2 } };
  const [ann] = await db
    .insert(users)
    .values({ name: "ann" })
    .onConflictDoUpdate(upsert)
    .returning();
  assert.deepEqual([ann.id, ann.score], [1, 2]);
  await assert.rejects(
    db.insert(users).values({ name: "bo" }),
    (error) => error.cause.code === "SQLITE_CONSTRAINT",
  );
  assert.equal((await db.delete(users).where(eq(users.id, 1))).rowsAffected, 1);
  assert.equal(await db.$count(posts), 0);
});

drizzleTest("a nested transaction is undone by itself", async (db) => {
  await db.transaction(async (outer) => {
    await outer.insert(users).values({ name: "cy" });
    const undone = outer.transaction(async (inner) => {
      await inner.insert(users).values({ name: "di" });
      inner.rollback();
    });
    await assert.rejects(undone, TransactionRollbackError);
    await outer.transaction((inner) => inner.insert(users).values({ name: "ed" }));
  });
  assert.deepEqual(await names(db), ["ann", "bo", "cy", "ed"]);
});

drizzleTest("a transaction that throws, and a batch that fails, write nothing", async (db) => {
  const throwing = db.transaction(async (transaction) => {
    await transaction.delete(users);
    throw new Error("on purpose");
  });
  await assert.rejects(throwing, /on purpose/);
  const insert = (name) => db.insert(users).values({ name }).returning({ id: users.id });
  await assert.rejects(db.batch([insert("cy"), insert("ann")]), /UNIQUE/);
  assert.deepEqual(await names(db), ["ann", "bo"]);
  const [[{ id }], found] = await db.batch([insert("cy"), db.query.users.findMany()]);
  assert.deepEqual([id > 2, found.length], [true, 3]);
});
