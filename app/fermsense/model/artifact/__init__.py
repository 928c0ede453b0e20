"""Saves and loads model files."""
