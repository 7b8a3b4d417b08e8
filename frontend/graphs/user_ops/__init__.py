"""Users' own ops: `mm.register_op`, their calls, and their functions as the compiler sees them."""
