"""The operator's console, and its JSON API."""
