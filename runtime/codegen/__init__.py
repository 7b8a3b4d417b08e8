"""From the loop IR to LLVM, and the launching of the tasks that it becomes."""
