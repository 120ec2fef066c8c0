"""Drift over time: each unit's about its own line, and one that all units share."""
