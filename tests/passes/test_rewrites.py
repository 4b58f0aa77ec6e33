"""What each pass makes of small blocks."""

import pytest

import tilewright.thread.ops  # noqa: F401
from tilewright.ir.parser import parse_block
from tilewright.ir.passes import fold, hoist, merge_common, remove_dead
from tilewright.ir.printer import format_block
from tilewright.tile.passes.accumulation import mma_accumulate
from tilewright.tile.passes.branches import convert_ifs
from tilewright.tile.passes.shapes import simplify_shapes


def canonical(block):
    for op in block.walk():
        for value in (*op.results, *(arg for region in op.regions() for arg in region.args)):
            value.name = ""
    return format_block(block)


def check(step, args, before, after=None):
    """Blocks are written with `;` between operations. Without `after`, nothing may change."""
    block, wanted = (parse_block(f"({args}) {{ {text} }}".replace(";", "\n")) for text in (before, after or before))
    step(block)
    if step in (fold, simplify_shapes, convert_ifs, mma_accumulate):
        remove_dead(block)
    assert canonical(block) == canonical(wanted)


@pytest.mark.parametrize(
    ("dtype", "function", "number", "vanishes"),
    [
        ("i32", "add", "0", True),
        ("i32", "mul", "1", True),
        ("u8", "and", "255", True),
        ("i8", "and", "-1", True),
        ("i32", "and", "1", False),
        ("bool", "and", "true", True),
        ("i64", "shr", "0", True),
        ("f32", "add", "-0.0", True),
        ("f32", "add", "0.0", False),
        ("f32", "mul", "0.0", False),
        ("f32", "mul", "1.0", True),
    ],
)
def test_identities(dtype, function, number, vanishes):
    before = f"%c: {dtype} = constant {number}; %y: {dtype} = map {function} [%x, %c]; yield [%y]"
    check(fold, f"%x: {dtype}", before, "yield [%x]" if vanishes else None)


def test_flushing_is_not_an_identity():
    check(fold, "%x: f32", "%c: f32 = constant 1.0; %y: f32 = map mul [%x, %c] flush=true; yield [%y]")


def test_constants_are_rounded_and_wrap():
    before = """%a: f16 = constant 0.1; %b: f32 = cast %a; %c: i8 = constant 100; %d: i8 = map add [%c, %c]
        %e: u8[4] = constant 1; %f: u32 = bitcast %e; yield [%b, %d, %f]"""
    after = """%b: f32 = constant 0.0999755859375; %d: i8 = constant -56; %f: u32 = constant 16843009
        yield [%b, %d, %f]"""
    check(fold, "", before, after)


def test_bits_that_no_constant_has_stay():
    check(fold, "", "%a: u32 = constant 1; %b: u8[4] = bitcast %a; yield [%b]")
    check(fold, "", "%a: u32 = constant 2143289345; %b: f32 = bitcast %a; yield [%b]")


def test_only_lossless_casts_cancel():
    check(fold, "%x: f16", "%a: f32 = cast %x; %b: f16 = cast %a; yield [%b]", "yield [%x]")
    check(fold, "%x: f32", "%a: f16 = cast %x; %b: f32 = cast %a; yield [%b]")


def test_a_scalar_never_replaces_a_vector():
    check(fold, "%x: i32", "%c: i32[4] = constant 0; %y: i32[4] = map add [%x, %c]; yield [%y]")
    check(
        fold,
        "%x: i32, %v: i32[4]",
        "%c: bool = constant true; %y: i32[4] = if %c { yield [%x] } else { yield [%v] }; yield [%y]",
        "%c: bool = constant true; %y: i32[4] = select %c %x %x; yield [%y]",
    )


@pytest.mark.parametrize(("stop", "after"), [(0, "yield [%x]"), (2, "%y: i32 = map neg [%x]; yield [%y]"), (3, None)])
def test_short_loops(stop, after):
    before = f"""%start: i32 = constant 0; %stop: i32 = constant {stop}; %step: i32 = constant 2
        %r: i32 = for %start %stop %step [%x] (%i: i32, %c: i32) {{ %n: i32 = map neg [%c]; yield [%n] }}
        yield [%r]"""
    check(fold, "%x: i32", before, after)


def test_a_carried_value_that_never_changes():
    check(
        fold,
        "%x: i32, %n: i32",
        """%r: i32 = for %x %n %n [%x] (%i: i32, %c: i32) { t.printf "%d" args=[%c]; yield [%c] }
        yield [%r]""",
        'for %x %n %n [] (%i: i32) { t.printf "%d" args=[%x] }; yield [%x]',
    )


def test_dead_cycles_go_and_what_feeds_a_live_value_stays():
    check(
        remove_dead,
        "%x: i32, %n: i32",
        """%p: i32, %q: i32, %r: i32, %s: i32 = for %x %n %n [%x, %x, %n, %n] (
            %i: i32, %a: i32, %b: i32, %c: i32, %d: i32) {
          %e: i32 = map add [%a, %b]; %f: i32 = map add [%c, %d]; yield [%b, %e, %f, %i] }; yield [%r]""",
        """%r: i32, %s: i32 = for %x %n %n [%n, %n] (%i: i32, %c: i32, %d: i32) {
          %f: i32 = map add [%c, %d]; yield [%f, %i] }; yield [%r]""",
    )


def test_effects_stay_and_unused_reads_go():
    kept = "%o: i32 = t.atomic add space=shared %p %p; %w: i32 = t.load shared %p order=acquire"
    check(
        remove_dead,
        "%p: i32, %c: bool",
        f"%r: i32 = if %c {{ {kept}; %v: i32 = t.load shared %p; yield [%v] }} else {{ yield [%p] }}",
        f"if %c {{ {kept} }} else {{ }}",
    )


def test_merging_respects_scopes_effects_and_signs():
    rest = """%l: i32 = t.load shared %x; %m: i32 = t.load shared %x; %p: f32 = constant 0.0
        %q: f32 = constant -0.0; %s: i32 = map sub [%x, %y]; %t: i32 = map sub [%y, %x]"""
    check(
        merge_common,
        "%x: i32, %y: i32, %c: bool",
        f"""if %c {{ %a: i32 = map add [%x, %y] }} else {{ }}
        %a: i32 = map add [%x, %y]; %b: i32 = map add [%y, %x]; {rest}; yield [%b]""",
        f"if %c {{ %a: i32 = map add [%x, %y] }} else {{ }}; %a: i32 = map add [%x, %y]; {rest}; yield [%a]",
    )


def test_reads_of_constant_memory_are_merged():
    def merge_reads(block):
        merge_common(block, constant_reads=block.ops[:2])

    first, last = "%l: i32 = t.load shared %x", "%n: i32 = t.load shared %x"
    before = f"{first}; %m: i32 = t.load shared %x; {last}; yield [%m, %n]"
    check(merge_reads, "%x: i32", before, f"{first}; {last}; yield [%l, %n]")


def test_hoisting_goes_as_far_as_the_operands_allow():
    stays = "%l: i32 = t.load shared %a; if %c { %g: i32 = map not [%x] } else { }"
    outer, inner = "for %x %x %x [] (%i: i32) {", "for %x %x %x [] (%j: i32) {"
    first, second = "%a: i32 = map neg [%x]", "%b: i32 = map add [%a, %i]"
    before = f"{outer} {inner} {first}; {second}; {stays} }} }}"
    check(hoist, "%x: i32, %c: bool", before, f"{first}; {outer} {second}; {inner} {stays} }} }}")
    check(lambda block: hoist(block, lambda op: False), "%x: i32, %c: bool", before)


def test_work_moves_before_broadcasts():
    check(
        simplify_shapes,
        "%s: f32, %row: f32[1x8]",
        """%one: f32[1x1] = reshape %s; %a: f32[4x8] = broadcast %one; %b: f32[4x8] = map exp [%a]
        %c: f32[4x8] = broadcast %row; %d: f32[4x8] = map mul [%b, %c]; yield [%d]""",
        """%e: f32 = map exp [%s]; %b: f32[1x8] = broadcast %e; %d: f32[1x8] = map mul [%b, %row]
        %r: f32[4x8] = broadcast %d; yield [%r]""",
    )


def test_chains_of_shape_operations_cancel():
    before = """%a: f32[8x4] = permute %x axes=[1, 0]; %b: f32[4x8] = permute %a axes=[1, 0]
        %c: f32[32] = reshape %b; %d: f32[4x8] = reshape %c; yield [%d]"""
    check(simplify_shapes, "%x: f32[4x8]", before, "yield [%x]")


def test_a_permuted_load_is_left_for_the_back_end():
    permute = "%p: f32[8x1] = permute %x axes=[1, 0]; yield [%p]"
    check(simplify_shapes, "%x: f32[1x8]", permute, "%p: f32[8x1] = reshape %x; yield [%p]")
    check(simplify_shapes, "%v: &f32[0x0], %i: i32", f"%x: f32[1x8] = load %v [%i, %i] steps=[1, 8]; {permute}")


def test_a_short_circuit_becomes_a_conjunction():
    check(
        convert_ifs,
        "%c: bool, %x: i32, %y: i32",
        "%r: bool = if %c { %t: bool = map lt [%x, %y]; yield [%t] } else { yield [%c] }; yield [%r]",
        "%t: bool = map lt [%x, %y]; %r: bool = map and [%c, %t]; yield [%r]",
    )


def test_a_promise_stays_in_its_branch():
    branch = "%r: i32 = if %c { %t: i32 = assume %x divisor=4; yield [%t] } else { yield [%x] }; yield [%r]"
    check(convert_ifs, "%c: bool, %x: i32", branch)


@pytest.mark.parametrize(("operand", "others", "fuses"), [("f16", "", True), ("e4m3", "", False), ("f16", "%p", False)])
def test_a_sum_joins_its_product(operand, others, fuses):
    before = f"""%z: f32[4x4] = constant 0.0; %p: f32[4x4] = mma %a %a %z
        %s: f32[4x4] = map add [%acc, %p]; yield [%s, {others}]"""
    after = "%s: f32[4x4] = mma %a %a %acc; yield [%s]"
    check(mma_accumulate, f"%a: {operand}[4x4], %acc: f32[4x4]", before, after if fuses else None)
