"""The schema of the plant file."""
