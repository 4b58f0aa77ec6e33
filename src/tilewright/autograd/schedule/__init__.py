"""Deciding which block of which backward kernel writes each part of each gradient."""
