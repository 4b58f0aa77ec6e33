"""Rewrites of a program: those that prepare it for the reverse sweep, and those that make the backward kernels fast."""
