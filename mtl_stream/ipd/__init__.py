"""The evidence of the full-data (IPD) method, formed from all rows in memory."""
