"""How long a launch takes, and what bounds it, from the GPU IR and a table of the card's rates. It needs no GPU.

evaluation   runs the kernel's integer arithmetic for a sample of blocks: iteration counts and addresses
costs        what each operation asks of a multiprocessor, with `arithmetic` for the elementwise ones
traffic      what its accesses ask of L1, L2 and memory
residency    what fills the registers and shared memory, and how many blocks fit
timing       puts these together, by the rules of `overlap`
advice       what a person could change
report       the result
"""
