"""Native kernels for ops that no loop nest over elements can run."""
