"""Subgroups as a mixture: its likelihood, and the search for the best one."""
