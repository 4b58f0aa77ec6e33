"""A launch as a custom call of XLA's, through its foreign function interface.

`ffi` declares that interface, `handler` serves a call in Python, and `registration` tells JAX of it. On an NVIDIA GPU,
the native launch path stands in front of the handler and repeats what it has done.
"""
