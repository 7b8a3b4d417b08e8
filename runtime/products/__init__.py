"""Dots and convolutions as matrix products."""
