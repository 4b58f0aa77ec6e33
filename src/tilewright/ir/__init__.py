"""What the tile IR and the thread IR share: SSA values, blocks, arithmetic and control flow."""
