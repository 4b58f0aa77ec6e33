"""Random signatures, for any package that has cuTile's `compilation` module."""

import dataclasses
import enum

from hypothesis import strategies as st

DTYPES = "bool_ int8 int16 int64 uint8 uint32 float16 bfloat16 float32 tfloat32 float8_e4m3fn float8_e5m2"


class Mode(enum.Enum):
    fast = 1
    very_slow = 2


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object


def signatures(ct):
    made = ct.compilation
    dtypes = st.sampled_from([getattr(ct, name) for name in DTYPES.split()])

    @st.composite
    def arrays(draw):
        ndim = draw(st.integers(0, 6))

        def per_axis(*choices):
            return draw(st.lists(st.sampled_from(choices), min_size=ndim, max_size=ndim))

        return made.ArrayConstraint(
            draw(dtypes),
            ndim,
            index_dtype=draw(st.sampled_from([ct.int32, ct.int64])),
            stride_lower_bound_incl=per_axis(None, 0, -20),
            alias_groups=draw(st.sampled_from([[], ["group0"], ["group0", "group1"]])),
            may_alias_internally=draw(st.booleans()),
            stride_constant=per_axis(None, None, 16, 32),
            shape_constant=per_axis(None, None, 0, 16),
            stride_divisible_by=per_axis(1, 4, 16),
            shape_divisible_by=per_axis(1, 4, 16),
            base_addr_divisible_by=draw(st.sampled_from([1, 16, 1024])),
        )

    leaves = st.one_of(
        arrays(),
        st.builds(made.ScalarConstraint, dtypes),
        st.builds(made.MulticastArrayConstraint, arrays()),
        st.builds(made.ListConstraint, arrays(), alias_groups=st.just(()), elements_may_alias=st.booleans()),
        st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(max_size=4)),
        dtypes | st.sampled_from(Mode),
    )

    def nested(inner):
        pairs = st.builds(made.DataclassConstraint, st.just(Pair), st.tuples(inner, inner))
        return st.lists(inner, max_size=3).map(tuple) | pairs

    plain = {"index_dtype": ct.int32, "stride_lower_bound_incl": 0, "may_alias_internally": False}
    shared = made.ArrayConstraint(ct.int8, 1, alias_groups=["group0", "group1"], **plain)
    parameters = st.lists(st.recursive(leaves, nested, max_leaves=4), max_size=4)
    convention = made.CallingConvention.cutile_python_v3()
    return parameters.map(lambda rest: made.KernelSignature([shared, *rest, shared], convention))
