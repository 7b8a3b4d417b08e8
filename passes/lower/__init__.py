"""Passes that rewrite what a target runs badly, or not at all, as ops that it runs well."""
