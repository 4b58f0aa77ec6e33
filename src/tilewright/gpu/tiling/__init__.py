"""Rewrites of the tile IR that make its tiles suit a multiprocessor.

Each takes a function and a `Context`, and changes the function in place. The result is still tile IR: it verifies,
and the interpreter gives the same results for it.
"""
