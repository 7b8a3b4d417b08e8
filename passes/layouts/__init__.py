"""Layout assignment. docs/layouts.md tells the method.

- What an op allows and prefers is a `constraint`: one of `along`, `reshapes`, `dots` and `alternatives`.
  `demands` picks it.
- `problem` states a program in the terms of `model`, at the prices of `costs`.
- `solver` chooses, with `moves` and `exhaustive`.
- `writing` puts the outcome on the graph, `check` tests it, and `clashes` says why each copy is there.
"""

from .assignment import assign_layouts, complete_layouts
from .check import check_layouts, layout_problems

__all__ = ["assign_layouts", "check_layouts", "complete_layouts", "layout_problems"]
