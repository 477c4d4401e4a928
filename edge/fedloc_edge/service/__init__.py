"""`edge-client run`, and checking that it can work."""
