"""Ways into Tilewright from code that was written for something else."""
