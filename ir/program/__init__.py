"""Whole programs, and building them by calling ops."""
