"""Element types, layouts and shapes."""
