"""How the reports are shown: as text, as a page, and while they are being made."""
