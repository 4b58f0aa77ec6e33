"""The thread IR: what each thread of a block does, close to PTX."""
