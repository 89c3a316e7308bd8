"""`covariance`."""
