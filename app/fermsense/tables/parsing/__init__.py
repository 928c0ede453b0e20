"""Parses cells and headings: numbers, timestamps, durations, names and units."""
