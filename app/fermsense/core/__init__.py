"""Types, errors and quality codes that every other package shares."""
