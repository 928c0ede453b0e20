"""Inference: a trained model, its recipe and its artifact."""
