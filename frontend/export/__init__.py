"""`mm.export`: a function or a module as a C library and its header."""
