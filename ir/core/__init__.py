"""Ops, the graph, and the interpreter that gives them their meaning."""
