"""The options of a fit, and the one driver from evidence to a fitted model."""
