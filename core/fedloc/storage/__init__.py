"""Atomic files, SQLite, serialization and migrations."""
