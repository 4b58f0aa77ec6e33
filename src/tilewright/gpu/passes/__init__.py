"""The passes over the GPU IR. Each takes a `Module` and a `Context`, and changes the module in place."""
