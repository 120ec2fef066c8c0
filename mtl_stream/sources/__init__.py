"""Every input format, as lazily read blocks of columns; and our own store of rows."""
