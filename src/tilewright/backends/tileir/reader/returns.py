"""Takes `return` out of loops: the loop breaks with a flag, and an `if` after it returns."""

from collections.abc import Iterator

from tilewright.backends.tileir.bytecode.model import Node, Region, Ssa, Tile

_FLAG = Tile("i1")


def lift_returns(region: Region) -> None:
    """In place, from the innermost loop outwards. A `placeholder` node gives any values of its types."""
    nodes = []
    for node in region.nodes:
        for inner in node["regions"] or ():
            lift_returns(inner)
        nodes.append(node)
        ends = list(_ends(node)) if node.name == "loop" else []
        if any(end.nodes[-1].name == "return" for end in ends):
            for end in ends:
                _break_with_flag(end, node)
            node.results.append(returned := Ssa(_FLAG))
            sides = [Region([], [Node("return", [], {"values": []})]), Region()]
            nodes.append(Node("if", [], {"a": returned, "regions": sides}, node.loc))
    region.nodes = nodes


def _ends(owner: Node) -> Iterator[Region]:
    """The regions whose last node leaves the loop."""
    for region in owner["regions"]:
        if region.nodes and region.nodes[-1].name in ("break", "return"):
            yield region
        for node in region.nodes:
            if node.name == "if":
                yield from _ends(node)


def _break_with_flag(region: Region, loop: Node) -> None:
    end, flag = region.nodes.pop(), Ssa(_FLAG)
    values, returns = end["values"], end.name == "return"
    if returns:
        values = [Ssa(result.type) for result in loop.results]
        region.nodes.append(Node("placeholder", values, {}, end.loc))
    region.nodes.append(Node("constant", [flag], {"data": bytes([returns])}, end.loc))
    region.nodes.append(Node("break", [], {"values": [*values, flag]}, end.loc))
