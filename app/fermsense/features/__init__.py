"""Converts sensor readings to model features, and detects sensor faults."""
