"""Tile functions with which the kernels of different ranks wait for each other."""

import tilewright as ct


def signal(counters, index):
    """Adds one to an integer, usually in another rank's memory, once this block's earlier stores can be seen."""
    ct.atomic_add(counters, index, 1, memory_order=ct.MemoryOrder.RELEASE, memory_scope=ct.MemoryScope.SYS)


def wait(counters, index, count, polls=None):
    """Returns when an integer has reached `count`. The block then sees all that came before those signals.

    With `polls`, the kernel fails an assertion if it has looked that many times in vain.
    """
    done = ct.int64(0)
    while ct.load(counters, index, (), memory_order=ct.MemoryOrder.ACQUIRE, memory_scope=ct.MemoryScope.SYS) < count:
        if polls is not None:
            done += 1
            ct.assert_(done < polls, "a signal did not arrive")
