"""Is the database backend for Django."""
