"""Buffer planning: give each value memory for as long as it is live, and let values follow each other in place.

Loops and branches are laid out on one timeline. Each value starts with a buffer of its own; buffers merge wherever that
saves a move or a write to fresh memory and their lives allow it; those that are left share one arena.
"""

from .planner import plan_buffers

__all__ = ["plan_buffers"]
