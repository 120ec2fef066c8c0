"""The record of a fit, inference from it, and its stored form."""
