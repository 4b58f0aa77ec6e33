"""The GPU IR: the tile IR with layouts in its types, and with shared memory and synchronisation as operations."""
