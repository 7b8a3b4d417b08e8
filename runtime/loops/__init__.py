"""The loop IR, how a fusion is lowered to it, and its passes. Nothing here writes LLVM. Start at `passes.py`."""
