"""Causal transformers that compute further inputs from the readings, in training and in serving alike."""
