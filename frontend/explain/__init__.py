"""`mm.explain`."""
