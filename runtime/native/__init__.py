"""The `native` back end: vectorized LLVM code."""
