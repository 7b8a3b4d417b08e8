"""The names that JAX defines: it traces its own function, and we inline or compile the result."""
