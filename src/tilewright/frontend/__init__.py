"""Runs a Python function's syntax tree at compile time, and emits IR for what must wait for run time.

Constants are ordinary Python objects, and run-time values are `Symbol`s, alone or inside tuples,
dicts and frozen dataclasses. A `Language` supplies the symbols' operators and the library; this
package supplies Python itself: scopes, calls and control flow.
"""
