"""Programs from JAX and back to it. Importing any module here but `interop` loads JAX."""
