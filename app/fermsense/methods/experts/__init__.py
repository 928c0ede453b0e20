"""Regression models that serve as experts: Gaussian process, SVR and neural network."""
