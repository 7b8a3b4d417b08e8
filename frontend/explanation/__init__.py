"""The parts of `mm.explain`."""
