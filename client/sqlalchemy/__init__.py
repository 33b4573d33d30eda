"""Holds the SQLAlchemy dialects."""
