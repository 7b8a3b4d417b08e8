"""Reading HLO text."""
