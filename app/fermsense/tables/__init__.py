"""Imports exports, logs and lab sheets as one tidy table, and saves such tables.

`importing` runs the steps in order: `readers` load cells, `detection` finds the tables and the role of each column, and
`assembly` joins them by batch. `parsing` converts cells to numbers and times for all three.
"""

lazy from fermsense.tables.importing import import_tables, read_table
lazy from fermsense.tables.writing import write_table

__all__ = ["import_tables", "read_table", "write_table"]
