"""Building a graph and rewriting it: `mnp`, `lax`, users' own ops and users' own passes."""
