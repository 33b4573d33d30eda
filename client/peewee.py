"""Holds the database class for peewee."""
