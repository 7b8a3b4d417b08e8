"""`mm.diagnose`: a program beside its f64 shadow, and experiments that show which roundings matter."""
