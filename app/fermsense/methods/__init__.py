"""Numerical methods on arrays: the regression experts, their ensemble, and the training methods that build them.

Features and targets are standardised. Column 0 of a feature matrix is the batch age, in typical batch durations.
"R&W" is Rasmussen and Williams, Gaussian Processes for Machine Learning (2006).
"""
