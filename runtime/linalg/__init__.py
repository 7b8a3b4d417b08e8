"""Linear algebra in native code: our own kernels for small matrices, and calls of SciPy's LAPACK for the rest."""
