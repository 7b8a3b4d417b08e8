"""`mm.compare`. Importing `sides`, or what needs it, loads JAX."""
