"""Tilewright: an open compiler for cuTile Python."""
