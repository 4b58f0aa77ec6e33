"""The demo's kernels. In a checkout these are links to the files in `examples/`."""
