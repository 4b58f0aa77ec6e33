"""A record of which block read and wrote which elements, and a page that draws it."""

from tilewright.backends.interp.trace.page import render
from tilewright.backends.interp.trace.recorder import Trace, observers, recording

__all__ = ["Trace", "observers", "recording", "render"]
