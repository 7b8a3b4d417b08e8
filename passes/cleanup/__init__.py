"""Passes that serve every target: inlining, inference, folding, identities and pruning."""
