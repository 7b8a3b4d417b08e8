"""A plan as a C library: the code of `native`, with an entry, threads and imports that need no Python."""
