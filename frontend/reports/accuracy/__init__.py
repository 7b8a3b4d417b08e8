"""What the reports share to judge a result: one measure of error, and the same program in wider types."""
