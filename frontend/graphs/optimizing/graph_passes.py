"""Users' passes that see the whole of a computation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ....ir.core.graph import CALLS, Computation, Instruction
from ....ir.program.program import Program
from ....ir.program.trace import Node, Nodes, Trace, Tracer, instruction_of
from ....ir.support.errors import BadType, BadValue, Error
from ....ir.syntax.printer import instruction_names
from ....passes.cleanup.editing import Editor
from ....passes.pipeline import Pass


class Graph:
    """One computation while a pass edits it: the entry, a loop's body or condition, a branch, a call or a fusion."""

    def __init__(self, editor: Editor, trace: Trace) -> None:
        self._editor = editor
        self._trace = trace
        self._nodes = Nodes(instruction_names, editor.is_needed)
        self._nodes.name_all(editor.computation)  # now, so that they are the names in the module's text

    @property
    def nodes(self) -> tuple[Node, ...]:
        """As they are now, operands first."""
        return tuple(self._nodes[x] for x in self._open().in_order())

    @property
    def root(self) -> Node:
        return self._nodes[self._open().computation.root]

    def replace(self, node: Node, value: Any) -> None:
        """Whatever reads `node` reads `value` instead, except for the nodes that were built for `value`."""
        self._open().replace(_instruction(node), self._trace.lift(value))

    def fuse(self, nodes: Iterable[Node]) -> Node:
        """Put one fusion in place of these nodes, and give it. Fusions among them are merged into it."""
        if isinstance(nodes, Node) or not isinstance(nodes, Iterable):
            raise BadType(f"`fuse` takes a list of nodes, not {nodes!r}")
        members = [_instruction(node) for node in nodes]
        if not members:
            raise BadValue("`fuse` was given no nodes")
        return self._nodes[self._open().fuse(members)]

    def _open(self) -> Editor:
        if self._trace.closed:
            raise BadValue("this graph's pass has ended: use a graph only inside the function that is given it")
        return self._editor


def _instruction(node: Any) -> Instruction:
    if not isinstance(node, Node | Tracer):
        raise BadType(f"expected a node of the graph, not {type(node).__name__}")
    return instruction_of(node)


def graph_pass(function: Callable[[Graph], Any]) -> Pass:
    """Make a pass of a function that gets each computation as a graph, innermost first, and edits it."""
    if not callable(function):
        raise BadType(f"@mm.graph_pass decorates a function of one graph, and takes no options such as {function!r}")
    name = getattr(function, "__name__", "pass")

    def run(program: Program) -> bool:
        try:
            changes = [_edit(computation, function) for computation in reversed(program.entry.array_regions(CALLS))]
        except Error as error:
            error.cause = f"in the pass {name!r}: {error.cause}"
            error.args = (error.cause,)
            raise
        except Exception as error:
            error.add_note(f"in the pass {name!r}")
            raise
        return any(changes)

    return Pass(name, run, is_users=True)


def _edit(computation: Computation, function: Callable[[Graph], Any]) -> bool:
    editor = Editor(computation)
    with Trace(computation).active() as trace:
        returned = function(Graph(editor, trace))
    if isinstance(returned, Node | Tracer) and not editor.has_changed:
        raise BadValue("it returned a value, which has no effect: call graph.replace(graph.root, value)")
    editor.finish()
    return editor.has_changed
