"""Native code as XLA calls it, through its foreign function interface."""
