"""Forms that published `cuda.lang` code uses."""

import numpy as np
import pytest
from simt.machines import refused, zeros

import tilewright as ct
import tilewright.simt as cl


def test_slices_share_their_array_s_memory(machine):
    @cl.kernel
    def kernel(x, *, start):
        room, i = cl.shared_array((2, 8), cl.int32), cl.thread_index(0)
        part = room.slice(1, 2, 6)
        part[1, i] = x.slice(0, start, start + part.shape[1])[i]
        cl.syncthreads()
        x[i] = room[1, 5 - i]

    machine.launch((1,), (4,), kernel, x := np.arange(8, dtype=np.int32), 4)
    assert x.tolist() == [7, 6, 5, 4, 4, 5, 6, 7]


def test_a_slice_must_lie_inside():
    @cl.kernel
    def constant():
        cl.shared_array(8, cl.int32).slice(0, 2, 9)

    @cl.kernel
    def computed(x, stop):
        x.slice(0, 2, stop)[0] = 1

    with refused(ct.TileTypeError, "stop <= 8", "slice(0, 2, 9)"):
        cl.launch(None, (1,), (1,), constant, ())
    with refused(ct.TileCheckError, "9", "slice(0, 2, stop)"):
        cl.launch(None, (1,), (1,), computed, (zeros(8), 9))


def test_the_constraint_p_takes_pointers_and_predicates(machine):
    @cl.kernel
    def kernel(x):
        i, pointer = cl.thread_index(0), x.get_base_pointer()
        cl.static_assert(cl.dtype_of(pointer) == cl.pointer_dtype(cl.int32))  # generic, as in `cuda.lang`
        (odd,) = cl.inline_ptx("setp.ne.u32 %0, %1, 0;", ("=p", cl.bool_), ("r", i % 2))
        (moved,) = cl.inline_ptx("add.u64 %0, %1, 16;", ("=p", pointer.dtype), ("p", pointer + i))
        cl.inline_ptx("@%0 st.global.u32 [%1], %2;", ("p", odd), ("p", moved), ("r", i))

    machine.launch((1,), (4,), kernel, x := np.full(8, -1, np.int32))
    assert x.tolist() == [-1, -1, -1, -1, -1, 1, -1, 3]


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.int64])
def test_mmio_accesses(machine, dtype):
    @cl.kernel
    def kernel(x):
        pointer = x.get_base_pointer()
        (pointer + 1).atomic_store(pointer.atomic_load(mmio=True) * 2, mmio=True)

    machine.launch((1,), (1,), kernel, x := np.array([-3, 0], dtype))
    assert x[1] == -6
    ptx = cl.compile_simt(kernel, [(x,)]).ptx
    assert ptx.index("ld.mmio.relaxed.sys") < ptx.index("fence.acq_rel.sys") < ptx.index("st.mmio.relaxed.sys")


def test_a_signature_need_not_state_the_stride_that_tma_needs():
    @cl.kernel
    def kernel(x):
        cl.prefetch_tensor_map(cl.tensor_map_tiled(x, (3, 8)))  # of which only the last side makes a whole row

    unknown = {"stride_lower_bound_incl": 0, "alias_groups": (), "may_alias_internally": False}
    array = cl.compilation.ArrayConstraint(cl.float32, 2, index_dtype=cl.int32, **unknown)
    assert "prefetch.tensormap" in cl.compile_simt(kernel, [cl.compilation.KernelSignature([array])], "sm_90").ptx
    with pytest.raises(ct.TileValueError, match="stride of 1"):
        cl.compile_simt(kernel, [(zeros(8, 16)[:, ::2],)], "sm_90")
