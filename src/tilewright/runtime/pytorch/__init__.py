"""A launch under PyTorch's tracers: one operator, which mutates the tensors that the kernel stores to.

`registration` defines the operator as soon as PyTorch is imported. `recording` turns a launch into a call of it.
`dynamo` gets a launch past `torch.compile`'s tracing of bytecode, and on to `recording`.
"""
