"""Effects of factors other than the unit, fitted together with the units' own."""
