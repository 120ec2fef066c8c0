"""The per-unit statistics that stand in for the rows."""
