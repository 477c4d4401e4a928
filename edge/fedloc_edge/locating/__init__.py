"""Fixes from scans: `Localizer`, `Tracker`, and the scan loop of a running device."""
