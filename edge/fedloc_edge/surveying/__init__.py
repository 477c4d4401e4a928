"""Labelling scans: from the page, from the command line, or on a fixed device."""
