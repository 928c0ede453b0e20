"""Combines the predictions of experts, and conditions them on lab results."""
