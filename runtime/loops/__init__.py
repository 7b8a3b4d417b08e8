"""Fusions as vectorized loop nests."""
