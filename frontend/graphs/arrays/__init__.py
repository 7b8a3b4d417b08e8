"""What the functions of `mnp` and `lax` are written with: dispatch, arguments, promotion and partial shapes."""
