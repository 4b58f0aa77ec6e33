"""Lowering from the tile IR to the thread IR."""
