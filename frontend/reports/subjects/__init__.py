"""What the reports are about: a module, an executable, or a function with its arguments."""
