"""Running batches, the model registry, accuracy monitoring and retraining."""
