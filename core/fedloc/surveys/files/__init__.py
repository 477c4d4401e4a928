"""Survey files: wide and long tables, JSON lines and FIND3 dumps, plain or gzipped."""
