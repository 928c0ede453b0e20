"""Applies readings and lab results to running batches."""
