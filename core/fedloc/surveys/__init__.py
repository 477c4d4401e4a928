"""Scans, surveys and their files, scanner output, and the site."""
