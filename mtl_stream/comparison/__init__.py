"""The streamed and the full-data method side by side, each in a process of its own."""
