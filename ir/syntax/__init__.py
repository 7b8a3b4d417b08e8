"""How HLO text spells attributes and constants, and the printer."""
