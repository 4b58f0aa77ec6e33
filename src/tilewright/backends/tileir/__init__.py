"""NVIDIA's Tile IR."""
