"""SQL. SQLite evaluates everything; this package decides where, and which rows move."""
