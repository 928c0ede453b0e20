"""Computes feed rate advice from a mass balance and an uptake forecast."""
