"""Layouts: linear maps over GF(2) between hardware positions and the elements of a tile."""
