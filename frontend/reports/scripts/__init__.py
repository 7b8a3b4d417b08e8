"""Reports on a whole script, which `minormajor python` runs. Importing any module here but `stacks` loads JAX."""
