"""Writing and compiling LLVM IR. Nothing here knows a graph."""
