"""The passes that say who waits for what, each alone on a module that is written by hand."""

import pytest
from gpu.ir_text import run_pass

from tilewright.gpu.passes.allocate import allocate
from tilewright.gpu.passes.fence_orders import fence_orders
from tilewright.gpu.passes.fence_proxies import fence_proxies
from tilewright.gpu.passes.insert_barriers import insert_barriers
from tilewright.gpu.passes.pingpong import pingpong
from tilewright.gpu.passes.release_stages import release_stages
from tilewright.gpu.passes.remove_conversions import remove_conversions
from tilewright.gpu.passes.schedule_waits import schedule_waits
from tilewright.gpu.passes.vectorise import vectorise

HEADER = """
tilewright gpu 1
parameters [
  Parameter(x spec=ArraySpec(f32 extents=[Size()] strides=[Size(constant=1)] alignment=16)),
  Parameter(y spec=ArraySpec(f32 extents=[Size()] strides=[Size(constant=1)] alignment=16)),
]
target Target(90)
$row = Layout([1, 2] threads=[4, 8, 16, 32, 64, 128, 256])
$strided = Layout([128, 256] threads=[1, 2, 4, 8, 16, 32, 64])
$run = Footprint(4 steps=[1, 2, 4, 8, 16, 32, 64, 128, 256] order=[1, 2, 4, 8, 16, 32, 64, 128, 256]
                 run=9 vector=2 uniform=2)
$acc = Layout([1, 512, 8, 16, 32] threads=[2, 4, 64, 128, 256, 1024, 2048])
$panel = SharedLayout(2 plain=[2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
                      swizzle=[0, 0, 0, 0, 0, 0, 16, 32, 64, 0, 0, 0] width=128)
$wgmma = MmaTiling(wgmma shape=[1, 64, 64, 64] instruction=[64, 64, 16] element=2 threads=[n1, n2, m0, m1, m2, m4, m5])
"""
SCALARS = """
  %zero: i32 = constant 0
  %one: i32 = constant 1
"""
SIGNATURE = "body (%x: *f32, %n: i32, %x_stride: i32, %y: *f32, %m: i32, %y_stride: i32) {"


def computing(body, phase):
    """A kernel of one partition, with views of both arrays."""
    views = "%xs: &f32[0] = view %x [%n] [%one]\n%ys: &f32[0] = view %y [%m] [%one]"
    return f"{HEADER}phase {phase}\n{SIGNATURE}\ng.partition compute warps=4 {{{SCALARS}{views}\n{body}\n}}\n}}"


def at(name, view, index="%zero"):
    return f"{name}: addresses f32[512] $row = g.tile_at {view} [{index}] steps=[512] footprint=$run"


def pipelined(consumer, phase, route="tma", config="wgmma=true in_flight=true", stages=2):
    """A producer that commits a stage in each of %n iterations, and the consumer's partition."""
    return f"""{HEADER}config Config({config})\nphase {phase}\n{SIGNATURE}
      %pipe: pipe = g.pipeline 8192 routes=[{route}] stages={stages}
      g.partition consumer warps=4 {{{SCALARS}
        %start: f32[64x64] $acc = constant 1.0
        {consumer}
      }}
      g.partition producer warps=4 {{{SCALARS}
        for %zero %n %one [] (%k: i32) {{
          %empty: stage = g.acquire %pipe
          g.commit %pipe %empty
        }}
      }}
    }}"""


def loop(body, yields="%sum", after=""):
    return f"""
      %total: f32[64x64] $acc = for %zero %n %one [%start] (%k: i32, %acc: f32[64x64] $acc) {{
        %full: stage = g.wait %pipe
        %tile: shared bf16[64x64] $panel = g.slot %full
        {body}
        yield [{yields}]
      }}
      g.print ["", ""] conversions=["%f"] [%total]
      {after}"""


MATMUL = "%sum: f32[64x64] $acc = g.mma %tile %tile %acc tiling=$wgmma"
RELEASE = "\ng.release %pipe %full"
BY_THREADS = """
    %loaded: bf16[64x64] $acc = g.shared_load %tile
    %sum: f32[64x64] $acc = cast %loaded"""
CHAIN = """
    %nothing: f32[64x64] $acc = constant 0.0
    %scores: f32[64x64] $acc = g.mma %tile %tile %nothing tiling=$wgmma
    %weights: bf16[64x64] $acc = cast %scores
    %sum: f32[64x64] $acc = g.mma %weights %tile %acc tiling=$wgmma"""


# ---- release_stages and fence_proxies


def test_a_stage_is_released_after_its_last_reader():
    result = run_pass(release_stages, pipelined(loop(BY_THREADS), "distributed"))
    assert result.has_in_order("g.shared_load\ng.release %pipe %full\ncast")


@pytest.mark.parametrize(
    ("route", "reader", "expected"),
    [
        ("tma", BY_THREADS, "g.shared_load\ng.proxy_fence\ng.release"),
        ("cp.async", MATMUL, "g.wait\ng.proxy_fence\ng.mma"),
        ("threads", MATMUL, "g.partition producer\ng.proxy_fence\ng.commit"),
    ],
)
def test_a_stage_that_changes_proxy_gets_one_fence(route, reader, expected):
    result = run_pass(fence_proxies, pipelined(loop(reader + RELEASE), "released", route))
    assert result.has_in_order(expected) and result.count("g.proxy_fence") == 1


@pytest.mark.parametrize(("route", "reader"), [("tma", MATMUL), ("cp.async", BY_THREADS), ("threads", BY_THREADS)])
def test_a_stage_that_stays_with_one_proxy_gets_none(route, reader):
    assert run_pass(fence_proxies, pipelined(loop(reader + RELEASE), "released", route)).count("g.proxy_fence") == 0


# ---- schedule_waits and pingpong


def test_an_accumulator_stays_in_flight_and_its_stage_is_released_an_iteration_later():
    assert run_pass(schedule_waits, pipelined(loop(MATMUL + RELEASE), "fenced")).has_in_order("""
        map lt
        g.no_stage
        for … %acc: in_flight f32[64x64] … %held: stage
        g.wgmma %tile %tile %acc
        g.wgmma_wait 1
        g.release %pipe %held
        yield [%sum, %full]
        g.wgmma_wait 0
        g.release %pipe
        else
    """)


def test_without_overlap_each_iteration_waits_before_it_releases():
    result = run_pass(schedule_waits, pipelined(loop(MATMUL + RELEASE), "fenced", config="wgmma=true", stages=1))
    assert result.has_in_order("g.wgmma %tile\ng.wgmma_wait 0\ng.release %pipe %full\nyield")
    assert result.count("g.no_stage") == 0


def test_one_wait_serves_the_scores_and_the_iteration_before():
    result = run_pass(schedule_waits, pipelined(loop(CHAIN + RELEASE), "fenced"))
    assert result.has_in_order("""
        g.wgmma %tile %tile none
        %acc…, %scores… = g.wgmma_wait 0
        g.release %pipe %held
        cast
        g.wgmma %weights
    """)
    assert result.count("g.wgmma_wait") == 2


def test_the_turn_is_given_up_between_two_chained_matmuls():
    scheduled = run_pass(schedule_waits, pipelined(loop(CHAIN + RELEASE), "fenced")).text
    two_warpgroups = scheduled.replace("Config(", "Config(warps=8 ")
    assert run_pass(pingpong, two_warpgroups).has_in_order("""
        g.give_turn only=1
        g.take_turn
        for
        g.wgmma %tile
        g.give_turn
        g.wgmma_wait 0
        g.take_turn
        g.wgmma %weights
        g.give_turn
        g.take_turn only=0
    """)
    declined = run_pass(pingpong, two_warpgroups, disabled=["pingpong"])
    assert declined.count("g.take_turn") == 0 and "it is switched off" in declined.report


# ---- fence_orders and insert_barriers


def test_an_ordered_tile_is_accessed_relaxed_between_fences():
    body = f"""
        %ones: f32[512] $row = constant 1.0
        {at("%p", "%ys")}
        %old: f32[512] $row = g.atomic add %p %ones order=acq_rel"""
    result = run_pass(fence_orders, computing(body, "fenced"))
    assert result.has_in_order("g.fence release scope=device\ng.atomic add\ng.fence acquire scope=device")
    assert "acq_rel" not in result.text


def accesses(*lines):
    return computing("\n".join(["%ones: f32[512] $row = constant 1.0", *lines]), "allocated")


LOAD_X, LOAD_Y = (f"{at(f'%p{name}', f'%{name}s')}\n%t{name}: f32[512] $row = g.load %p{name}" for name in "xy")
STORE_Y = f"{at('%q', '%ys', '%one')}\ng.store %q %ones"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ((STORE_Y, LOAD_Y), "g.store\ng.barrier\ng.load"),
        ((LOAD_Y, STORE_Y), "g.load\ng.barrier\ng.store"),
        ((LOAD_X, "g.fence release scope=device"), "g.load\ng.barrier\ng.fence"),
        (("g.fence acquire scope=device", LOAD_X), "g.fence\ng.barrier\ng.load"),
        ((STORE_Y, "for %zero %n %one [] (%k: i32) {", LOAD_Y, "}"), "g.store\ng.barrier\nfor\ng.load"),
    ],
)
def test_accesses_that_conflict_get_one_barrier(lines, expected):
    result = run_pass(insert_barriers, accesses(*lines))
    assert result.has_in_order(expected) and result.count("g.barrier") == 1


def test_a_loop_orders_its_iterations():
    result = run_pass(insert_barriers, accesses("for %zero %n %one [] (%k: i32) {", LOAD_Y, STORE_Y, "}"))
    assert result.has_in_order("for\ng.barrier\ng.load\ng.barrier\ng.store")


@pytest.mark.parametrize("lines", [(LOAD_X, STORE_Y), (LOAD_X, "g.fence acquire scope=device")])
def test_accesses_that_cannot_conflict_get_none(lines):
    assert run_pass(insert_barriers, accesses(*lines)).count("g.barrier") == 0


# ---- remove_conversions, vectorise and allocate

THERE_AND_BACK = f"""{LOAD_X}
    %there: f32[512] $strided = g.convert_layout %tx
    %doubled: f32[512] $strided = map add [%there, %there]
    %back: f32[512] $row = g.convert_layout %doubled
    {at("%q", "%ys")}
    g.store %q %back"""


def test_a_range_is_computed_again_instead_of_converted():
    body = f"""
        %range: i32[512] $strided = iota
        %floats: f32[512] $strided = cast %range
        %moved: f32[512] $row = g.convert_layout %floats
        {at("%q", "%ys")}
        g.store %q %moved"""
    result = run_pass(remove_conversions, computing(body, "distributed"))
    assert result.count("g.convert_layout") == 0 and result.count("iota") == 1 and "[128, 256]" not in result.text


def test_a_conversion_leaves_the_loop_that_only_uses_its_tile():
    body = THERE_AND_BACK.replace("%there:", "for %zero %n %one [] (%k: i32) {\n%there:") + "\n}"
    result = run_pass(remove_conversions, computing(body, "distributed"))
    assert result.has_in_order("g.convert_layout %tx\nfor\nmap add\ng.convert_layout")


def test_accesses_are_as_wide_as_a_threads_run():
    result = run_pass(vectorise, computing(THERE_AND_BACK, "distributed"))
    assert result.has_in_order("g.load … vector=[1, 2] read_only=true\ng.store … vector=[1, 2]")
    assert "16-byte accesses" in result.report


def test_conversions_take_turns_in_one_scratch_behind_a_barrier():
    allocated = run_pass(allocate, computing(THERE_AND_BACK, "fenced"))
    assert allocated.module.shared_bytes == 2048
    assert run_pass(insert_barriers, allocated.text).has_in_order("""
        memory u8[2048] = g.alloc 0 temporary=true
        g.convert_layout
        memory u8[2048] = g.alloc 0 temporary=true
        g.barrier
        g.convert_layout
    """)
