"""One fit. ``patch`` has the loop, and the other modules are its steps."""
