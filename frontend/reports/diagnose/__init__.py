"""`mm.diagnose`: a program beside its f64 twin, and experiments that show which roundings matter."""
