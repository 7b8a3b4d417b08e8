"""Programs from JAX and back to it. Importing any module here loads JAX."""
