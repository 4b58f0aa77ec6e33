"""The field set: kernels of the kinds that people write because no library has them.

They are plain cuTile, as a user would first write it. None is edited to suit the compiler.
"""

from tilewright.bench.field import attention, matmuls, memory_bound

ROWS = attention.ROWS | matmuls.ROWS | memory_bound.ROWS
