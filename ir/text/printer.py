"""Modules as HLO text."""


def print_module(module):
    lines = []
    for computation in reversed(module._entry.nested()):
        names = {x: f"%{x.op.name}.{i}" for i, x in enumerate(computation)}
        lines.append(f"{id(computation):x} {{")
        for x in computation:
            attrs = {k: f"{id(v):x}" if hasattr(v, "root") else v for k, v in x.attrs.items()}
            operands = ", ".join(names[y] for y in x.operands)
            lines.append(f"  {'ROOT ' * x.is_root}{names[x]} = {x.shape} {x.op.name}({operands}) {attrs or ''}")
        lines.append("}")
    return "\n".join(lines)
