"""Converts a table of past batches to training examples."""
