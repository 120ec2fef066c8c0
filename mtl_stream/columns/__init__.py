"""Blocks of columns, coded text, and the numbering and matching of ids."""
