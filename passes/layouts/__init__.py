"""Layout assignment. docs/layouts.md tells the method.

`problem` states a module as choices under each op's `rules`, `solver` makes them with `min_cut`, and `writing` puts
them on the graph. `check` tests the outcome, and `clashes` says why each copy is there.
"""

from .assignment import assign_layouts, complete_layouts
from .check import check_layouts, layout_problems

__all__ = ["assign_layouts", "check_layouts", "complete_layouts", "layout_problems"]
