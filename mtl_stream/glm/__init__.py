"""Binary and count responses: a few passes, each giving one quadratic form a unit."""
