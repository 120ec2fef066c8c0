"""Formulas and row filters: from text to the values of a design's columns."""
