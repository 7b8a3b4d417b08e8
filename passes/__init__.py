"""Graph to graph. Internal."""
