"""What `tilewright bench` runs: suites of workloads, which it times beside other compilers or soaks for races.

See docs/benchmarking.md. Most modules here need PyTorch, for inputs and references.
"""
