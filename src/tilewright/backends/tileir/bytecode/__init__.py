"""The binary form of Tile IR, to and from a plain model of its operations."""

from tilewright.backends.tileir.bytecode.decoder import decode
from tilewright.backends.tileir.bytecode.encoder import encode

__all__ = ["decode", "encode"]
