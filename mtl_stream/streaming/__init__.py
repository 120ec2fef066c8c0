"""Passes over the rows, and the sums that they keep."""
