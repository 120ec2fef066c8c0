"""A fitted model as text, tables, plots and a page."""
