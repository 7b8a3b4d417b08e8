"""Running passes, ours and the user's own."""
