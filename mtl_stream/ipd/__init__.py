"""The full-data (IPD) estimator, and its comparison with the streamed one."""
