"""Scanning: running the system's WiFi tools."""
