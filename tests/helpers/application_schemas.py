"""Scripts in the styles of well-known SQLite applications, each with writes that it would make."""

# Triggers in place of foreign keys, the program's own functions, and an index of another table.
LIBRARY = (
    """
CREATE TABLE works (id INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT COLLATE NOCASE, sort TEXT,
  tag TEXT DEFAULT (uuid4()));
CREATE TABLE remarks (id INTEGER PRIMARY KEY, work INTEGER NOT NULL, body TEXT DEFAULT "");
CREATE TABLE removals (title);
CREATE VIRTUAL TABLE remarks_fts USING fts5(body, content = 'remarks', content_rowid = 'id',
  tokenize = 'porter unicode61');
CREATE TRIGGER remark_in AFTER INSERT ON remarks BEGIN
  INSERT INTO remarks_fts(rowid, body) VALUES (NEW.id, NEW.body); END;
CREATE TRIGGER remark_out AFTER DELETE ON remarks BEGIN
  INSERT INTO remarks_fts(remarks_fts, rowid, body) VALUES('delete', OLD.id, OLD.body); END;
INSERT INTO works VALUES (1, 'The Sea', 'Sea, The', 'a'), (2, 'Hills', 'Hills', 'b');
INSERT INTO remarks VALUES (10, 1, 'Wet throughout'), (11, 2, 'Steep');
CREATE TRIGGER work_in AFTER INSERT ON works BEGIN
  UPDATE works SET sort = title_sort(NEW.title) WHERE id = NEW.id; END;
CREATE TRIGGER works AFTER DELETE ON works BEGIN
  DELETE FROM remarks WHERE work = OLD.id; INSERT INTO removals VALUES (OLD.title); END;
CREATE TRIGGER also AFTER DELETE ON works BEGIN INSERT INTO removals VALUES (OLD.id); END;
CREATE TRIGGER remark_needs_work BEFORE INSERT ON remarks BEGIN
  SELECT CASE WHEN (SELECT id FROM works WHERE id = NEW.work) IS NULL
  THEN RAISE(ABORT, 'no such work') END; END;
CREATE VIEW shelf AS SELECT title_sort(title) AS sort FROM works;
pragma user_version=25;
""",
    "DELETE FROM works WHERE id = 1; INSERT INTO remarks VALUES (12, 2, 'Green')",
)

# Text keys, whose rowids tie the rows to their full-text index.
CHAT_LOG = (
    """
CREATE TABLE [talks] ([id] TEXT PRIMARY KEY);
CREATE TABLE "replies" ([id] TEXT PRIMARY KEY, [talk] TEXT REFERENCES [talks]([id]), [said] TEXT);
CREATE VIRTUAL TABLE [replies_fts] USING FTS5 ([said], content=[replies]);
CREATE TRIGGER [replies_ai] AFTER INSERT ON [replies] BEGIN
  INSERT INTO [replies_fts] (rowid, [said]) VALUES (new.rowid, new.[said]); END;
CREATE TRIGGER [replies_au] AFTER UPDATE ON [replies] BEGIN
  INSERT INTO [replies_fts] ([replies_fts], rowid, [said]) VALUES('delete', old.rowid, old.[said]);
  INSERT INTO [replies_fts] (rowid, [said]) VALUES (new.rowid, new.[said]); END;
INSERT INTO talks VALUES ('t');
INSERT INTO replies VALUES ('z', 't', 'first'), ('y', 't', 'second'), ('x', 't', 'third');
INSERT INTO replies_fts (replies_fts) VALUES ('optimize');
""",
    "UPDATE replies SET said = 'again' WHERE id = 'y'; INSERT INTO replies VALUES ('w', 't', 'n')",
)

# A full-text table that is the only home of its text, and has a column named docid.
BOOKMARKS = (
    """
CREATE TABLE IF NOT EXISTS link (id INTEGER NOT NULL, url TEXT, CONSTRAINT link_PK PRIMARY KEY(id));
CREATE TABLE IF NOT EXISTS label (link INTEGER, name TEXT, PRIMARY KEY (link, name),
  CONSTRAINT label_FK FOREIGN KEY(link) REFERENCES link(id));
CREATE VIRTUAL TABLE IF NOT EXISTS link_content
  USING fts5(title, html, docid);
INSERT INTO link VALUES (1, 'a'), (2, 'b');
INSERT INTO label VALUES (2, 'x');
INSERT INTO link_content (docid, title, html) VALUES (2, 'It''s B', '<p>b</p>');
""",
    "INSERT INTO link_content VALUES ('A', '', 1); DELETE FROM link_content WHERE docid = 2",
)

# Tables that refer to each other, and triggers that write to their own rows.
RENTALS = (
    """
CREATE TABLE clerk (id INT NOT NULL, shop INT, edits INT, PRIMARY KEY (id),
  CONSTRAINT fk_shop FOREIGN KEY (shop) REFERENCES shop (id) ON DELETE NO ACTION ON UPDATE CASCADE)
;
CREATE TRIGGER clerk_ai AFTER INSERT ON clerk
 BEGIN
  UPDATE clerk SET edits = edits + 1 WHERE rowid = new.rowid;
 END
;
CREATE TRIGGER clerk_au AFTER UPDATE ON clerk
 BEGIN
  UPDATE clerk SET edits = edits + 1 WHERE rowid = new.rowid;
 END
;
CREATE TABLE shop (id INTEGER NOT NULL, head INT REFERENCES clerk, note BLOB SUB_TYPE TEXT,
  PRIMARY KEY (id));
INSERT INTO shop VALUES (1, NULL, 'x');
INSERT INTO clerk VALUES (7, 1, 0);
UPDATE shop SET head = 7;
""",
    "UPDATE shop SET id = 2",
)

# Rows before their parents, with foreign keys turned off and on again.
TRADERS = (
    """
PRAGMA foreign_keys=off;
DROP TABLE IF EXISTS [Sale Lines];
CREATE TABLE [Sale Lines] ([Sale] INTEGER, [Price] NUMERIC CHECK ([Price]>=(0)),
  FOREIGN KEY ([Sale]) REFERENCES [Sales] ([Id]) ON DELETE CASCADE ON UPDATE NO ACTION);
INSERT INTO [Sale Lines] VALUES (1, 2.5), (2, 4);
CREATE TABLE [Sales] ([Id] INTEGER PRIMARY KEY AUTOINCREMENT, [After] REFERENCES [Sales] ([Id]));
INSERT INTO [Sales] VALUES (1, 2);
INSERT INTO [Sales] VALUES (2, NULL);
PRAGMA foreign_keys=on;
CREATE VIEW [All Lines] AS SELECT * FROM [Sale Lines];
CREATE TRIGGER [Add] INSTEAD OF INSERT ON [All Lines] BEGIN
  INSERT INTO [Sale Lines] VALUES (new.Sale, 2 * new.Price); END;
PRAGMA application_id = -7;
""",
    "DELETE FROM Sales WHERE Id = 1; INSERT INTO [All Lines] VALUES (2, 1)",
)

APPLICATIONS = {
    "library": LIBRARY,
    "chat log": CHAT_LOG,
    "bookmarks": BOOKMARKS,
    "rentals": RENTALS,
    "traders": TRADERS,
}
