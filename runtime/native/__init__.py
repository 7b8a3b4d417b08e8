"""The `native` back end: a plan is emitted as an artifact, and that is loaded."""
