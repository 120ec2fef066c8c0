"""Fusion of units: penalties, ADMM, the lambda path and the paper's procedure."""
