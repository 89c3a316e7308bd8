"""The derivative of a solve, and `covariance`."""
