"""Random valid kernels, to hold every back end and pass to the interpreter's results. See docs/testing.md."""
