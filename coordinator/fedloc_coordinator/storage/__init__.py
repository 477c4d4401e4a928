"""The coordinator's persistent state: its database, startup, rollback and backup."""
