from simt.machines import hopper, machine

__all__ = ["hopper", "machine"]
