"""The polling loop: read tags, detect batches, store rows and write estimates back."""
