"""Which tokens run in each step, and in which pages. Plain synchronous code, with no I/O."""
