"""The questions that users ask of a program: `compare`, `diagnose`, `explain` and `profile`."""
