import pytest

from tilewright.tile.aliasing import Aliasing
from tilewright.tile.ops import Access
from tilewright.tile.text import parse_function

ARRAY = "i32 extents=[] strides=[]"


def analyse(body):
    function = parse_function(f"""tilewright tile 1
        name test
        parameters [
          Parameter(x spec=ArraySpec({ARRAY})),
          Parameter(y spec=ArraySpec({ARRAY} alias_group=0)),
          Parameter(z spec=ArraySpec({ARRAY} alias_group=0)),
          Parameter(list spec=ListSpec(ArraySpec({ARRAY}))),
        ]
        body (%x: *i32, %y: *i32, %z: *i32, %table: *i64, %n: i32) {{
          %c: bool = constant true
          %far: i64 = constant 64
          %vx: &i32 = view %x [] []
          %vy: &i32 = view %y [] []
          %vz: &i32 = view %z [] []
          {body}
        }}""")
    return Aliasing(function), [op for op in function.body.walk() if isinstance(op, Access)]


@pytest.mark.parametrize(
    ("pointer", "written"),
    [
        ("%p: *i32 = advance %x %far", "x"),
        ("%p: *i32 = assume %y divisor=16", "y z"),
        ("%p: *i32 = list_item %table %n %n", "list"),
        ("%p: *i32 = select %c %x %z", "x y z"),
        ("%p: *i32 = if %c { yield [%x] } else { yield [%x] }", "x"),
        (
            "%p: *i32, %q: *i32 = for %n %n %n [%x, %y] (%i: i32, %a: *i32, %b: *i32) { yield [%b, %a] }",
            "x y z",
        ),
        ("%p: *i32 = bitcast %far", "x y z list"),
    ],
)
def test_provenance(pointer, written):
    aliasing, (load, store) = analyse(f"""{pointer}
        %v: &i32 = view %p [] []
        %t: i32 = load %vx [] steps=[]
        store %v [] steps=[] %t""")
    assert [parameter.name for parameter in aliasing.written_parameters()] == written.split()
    assert aliasing.may_overlap(load, store) == ("x" in written) != aliasing.is_read_only(load)


def order(body):
    aliasing, accesses = analyse(body)
    return [[accesses.index(earlier) for earlier in aliasing.tokens[op]] for op in accesses]


def test_only_conflicts_are_ordered():
    assert order("""%a: i32 = load %vx [] steps=[]
        %b: i32 = load %vy [] steps=[]
        %d: i32 = load %vy [] steps=[]
        store %vz [] steps=[] %a
        if %c { store %vx [] steps=[] %a } else { %e: i32 = load %vx [] steps=[] }
        store %vx [] steps=[] %a""") == [[], [], [], [1, 2], [0], [], [0, 4, 5]]


def test_acquire_and_release_order_everything_on_one_side():
    assert order("""%a: i32 = load %vy [] steps=[]
        %b: i32 = load %vx [] steps=[] order=acquire scope=device
        %d: i32 = load %vy [] steps=[]
        store %vx [] steps=[] %a order=release scope=device""") == [[], [], [1], [0, 1, 2]]


def test_a_loop_follows_its_earlier_trips():
    assert order("""for %n %n %n [] (%i: i32) {
          %a: i32 = load %vx [] steps=[]
          store %vx [] steps=[] %a
        }""") == [[1], [0, 1]]
