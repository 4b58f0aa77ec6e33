"""Layouts: linear maps over GF(2) between hardware positions and the elements of a tile.

The idea is that of Triton's linear layouts (Zhou and others, 2025). Every side of a tile is a power of two here, so
each bit of an element's row-major index belongs to one axis. In a tile of 4 x 8, the bits 1, 2 and 4 count columns,
and 8 and 16 count rows. A layout says which bit of the index each bit of a hardware position sets:

    Layout(registers=(1,), threads=(2, 4, 8, 16, 0))

                column   0     1     2     3     4     5     6     7
        row 0          t0.0  t0.1  t1.0  t1.1  t2.0  t2.1  t3.0  t3.1        thread.register
        row 1          t4.0  t4.1  t5.0  t5.1  t6.0  t6.1  t7.0  t7.1
        ...

The last thread bit sets nothing, so threads 16 to 31 hold replicas of what threads 0 to 15 hold.

Operations on tiles are then operations on these short tuples. A reshape changes no index, so it keeps the layout. A
transpose renumbers the index's bits. A reduction removes bits: those in registers by plain arithmetic, those in lanes
by shuffles, and the rest through shared memory. A swizzle of shared memory is one more linear map.

| Module | Subject |
| --- | --- |
| `linear` | The maps themselves |
| `registers` | A tile in the registers of warps and blocks |
| `shared` | A tile in shared memory, and the instructions that move it |
| `conversion` | The way from one layout in registers to another |
| `reduction` | The order in which a reduction or scan combines bits |
| `mma` | The layouts that the tensor cores' instructions prescribe |
"""
