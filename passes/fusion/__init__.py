"""Fusion: which instructions run together, a tile at a time."""
