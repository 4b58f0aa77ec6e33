"""The tile IR: one block of a kernel, as operations on whole tiles."""
