"""What a user touches. Only the names that `minormajor` exports are public."""
