"""`mm.check`."""
