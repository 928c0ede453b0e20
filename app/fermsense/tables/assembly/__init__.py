"""Assigns tag groups to batches, aligns them on time zero and joins them into one tidy table."""
