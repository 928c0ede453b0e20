"""Detects the tables in a sheet, their headers and layouts, and the role of each column."""
