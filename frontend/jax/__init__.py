"""The ways to and from JAX: its programs as ours, its functions inside our traces, and our code inside its process."""
