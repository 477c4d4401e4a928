"""The survey page for a phone's browser."""
