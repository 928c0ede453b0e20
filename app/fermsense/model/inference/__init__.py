"""Estimates the targets of a running batch from its readings and lab results."""
