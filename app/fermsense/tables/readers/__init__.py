"""Reads the cells of text, workbook and Parquet files, without interpreting them."""
