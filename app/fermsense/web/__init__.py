"""The dashboard and the training report."""
