"""Paths and URLs: one location, one error guard, one atomic writer."""
