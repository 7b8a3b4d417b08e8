"""From a function or a module to something callable: tracing, the back ends, executables and `jit`."""
