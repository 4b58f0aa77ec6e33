"""Recording what a translation reads from the program around the kernel.

Those values are compiled in, so the code is stale once a place holds something else. The front end
reports each name, attribute and item as it reads it, whatever the route by which it came there.
Where Python itself runs a user's code, as under `static_eval`, the reads cannot be seen, and all
that the code could reach is recorded instead.
"""

import dataclasses
import functools
import gc
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from tilewright.frontend import bytecode
from tilewright.frontend.places import ABSENT, Access, Capture, member

_ATOMS = (int, float, str, bytes, type(None))
_CONTAINERS = (dict, list, set, deque)
_WRAPPERS = (ChainMap, MappingProxyType, UserDict, UserList)
"""The standard library's containers that keep their items in others."""
_METHODS = (FunctionType, staticmethod, classmethod)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Reads:
    """The places that one translation has read. `package` is the kernel's own."""

    def __init__(self, package: str = "") -> None:
        self._package = package
        self._captures: dict[Hashable, Capture] = {}
        self._host_dicts: dict[int, dict] = {}
        """The dicts that came from outside. Those that a kernel makes never change."""
        self._exposed: set[Hashable] = set()
        """The places that Python itself could read, and so could also write."""
        self._visited: dict[int, Any] = {}
        self._namespaces: list[tuple[Any, set[str]]] = []
        """The modules, classes and instances among the visited, with the attributes that are dealt with."""
        self._mentioned: set[str] = set()
        self._pending: list[Any] = []
        self._is_exploring = False

    def added_to(self, earlier: Iterable[Capture]) -> tuple[Capture, ...]:
        """These reads, and those of the kernel's earlier translations.

        What a translation changes, such as a counter or a memo, is not its input. But an empty
        place that it fills, as lazy initialisation does, counts with its new value.
        """
        captures = dict(self._captures)
        for place in self._exposed:
            if (capture := captures[place]).is_current:
                continue
            if capture.value is None or capture.value is ABSENT:
                captures[place] = capture.again()
            else:
                del captures[place]
        captures |= {capture.place: capture for capture in earlier}
        return tuple(captures.values())

    def watch(self, access: Access, holder: Any, key: Any = None) -> Any:
        """Records a place, and gives what it holds."""
        capture = Capture.of(access, holder, key)
        if self._captures.setdefault(capture.place, capture) is capture:
            self.came_from_outside(capture.value)
        if self._is_exploring:
            self._exposed.add(capture.place)
        return capture.value

    def is_from_outside(self, value: dict) -> bool:
        return id(value) in self._host_dicts

    def came_from_outside(self, value: Any) -> None:
        """Makes later reads of the dicts in a value count."""
        if isinstance(value, dict):
            self._host_dicts[id(value)] = value
        for part in _fixed_parts(value):
            self.came_from_outside(part)

    # ---- What the front end reads itself

    def function(self, function: FunctionType) -> None:
        """The code and the defaults of a function that is inlined."""
        if is_ours(function):
            return
        self.watch(Access.CODE, function)
        if function.__defaults__:
            self.watch(Access.ATTRIBUTE, function, "__defaults__")
        if function.__kwdefaults__:
            self.watch(Access.CONTENTS, self.watch(Access.ATTRIBUTE, function, "__kwdefaults__"))

    def name(self, function: FunctionType, name: str) -> Any:
        """A variable of an enclosing function, or else a global. It may be ABSENT."""
        free = function.__code__.co_freevars
        place: tuple[Access, Any, Any] = (Access.ITEM, function.__globals__, name)
        if function.__closure__ and name in free:
            place = (Access.CELL, function.__closure__[free.index(name)], None)
        return Capture.of(*place).value if is_ours(function) else self.watch(*place)

    def member(self, cls: type, name: str) -> Any:
        """What a class declares. It may be ABSENT."""
        is_fixed = cls.__flags__ & _IMMUTABLE_TYPE or is_ours(cls)
        return member(cls, name) if is_fixed else self.watch(Access.MEMBER, cls, name)

    def attribute(self, owner: Any, name: str) -> None:
        """What `getattr(owner, name)` depends on."""
        if self._stored_attribute(owner, name) is _COMPUTED:
            self._mentioned.add(name)
            self.anything_in(owner)

    def item(self, container: Any, key: Any) -> None:
        """What `container[key]` depends on."""
        if type(container) is dict and id(container) not in self._host_dicts:
            return
        if not isinstance(container, tuple) and self._stored_item(container, key) is _COMPUTED:
            self.anything_in(container)

    def contents(self, value: Any) -> None:
        """All the items of the containers in a value that is used as a whole."""
        if isinstance(value, tuple):
            for item in value:
                self.contents(item)
        if isinstance(value, _WRAPPERS):
            self.anything_in(value)
        is_mutable = isinstance(value, list | set | deque) or id(value) in self._host_dicts
        if is_mutable and (id(value), None, Access.CONTENTS) not in self._captures:
            self.contents(self.watch(Access.CONTENTS, value))

    def _stored_attribute(self, owner: Any, name: str) -> Any:
        """Records an attribute and gives it, unless code computes it."""
        if is_ours(owner) and not isinstance(owner, FunctionType):
            return None
        if isinstance(owner, ModuleType):
            return self.watch(Access.ITEM, vars(owner), name)
        if isinstance(owner, super):
            return tuple(self.member(base, name) for base in owner.__self_class__.__mro__)  # type: ignore[attr-defined]
        if isinstance(owner, type):
            return self.member(owner, name)
        cls = type(owner)
        declared = member(cls, name)
        own = getattr(owner, "__dict__", {})
        if _is_frozen(owner) and name in own:
            return own[name]
        if isinstance(declared, MemberDescriptorType) or (name in own and not hasattr(declared, "__set__")):
            return getattr(owner, name, None) if _is_frozen(owner) else self.watch(Access.ATTRIBUTE, owner, name)
        if type(own) is dict and hasattr(owner, "__dict__") and not _is_frozen(owner):
            self.watch(Access.ITEM, own, name)  # nothing hides what the class declares
        self.member(cls, name)
        if declared is ABSENT:
            return _COMPUTED if member(cls, "__getattr__") is not ABSENT else None
        return _COMPUTED if hasattr(declared, "__get__") and not isinstance(declared, _METHODS) else declared

    def _stored_item(self, container: Any, key: Any) -> Any:
        if type(container) is dict and isinstance(key, Hashable):
            return self.watch(Access.ITEM, container, key)
        if type(container) is list and type(key) is int:
            return self.watch(Access.INDEX, container, key)
        return _COMPUTED

    # ---- What Python itself may read

    def anything_in(self, *values: Any) -> None:
        """All that code which is handed these values could reach, short of other packages' insides."""
        with self._exploring():
            self._pending += values

    def expression(self, code: CodeType, namespace: Mapping[str, Any]) -> None:
        """All that an expression could read when Python evaluates it with these names."""
        with self._exploring():
            self._follow_paths(code, namespace.get)

    @contextmanager
    def _exploring(self) -> Iterator[None]:
        """Visits what the block leaves pending, until neither a new value nor a new attribute's name turns up."""
        self._is_exploring = True
        yield
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for owner, done in self._namespaces:
                for name in self._mentioned - done:
                    self._visit_attribute(owner, name)
                done |= self._mentioned
        self._is_exploring = False

    def _visit(self, value: Any) -> None:
        if type(value) in _ATOMS or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        self._pending += _fixed_parts(value)
        if isinstance(value, _CONTAINERS):
            self._pending += self.watch(Access.CONTENTS, value)
        if isinstance(value, _WRAPPERS):
            self._mentioned.update(("data", "maps"))
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif not is_ours(value) and type(value) not in (tuple, *_CONTAINERS):
            self._namespaces.append((value, set()))
            cls = value if isinstance(value, type) else type(value)
            self._pending += cls.__mro__[1:-1]  # for `super()`
            self._mentioned.update(self._special_methods(cls))
            if isinstance(value, type):
                self._pending += [self.member(cls, name) for name in _CONSTRUCTORS]

    def _visit_function(self, function: FunctionType) -> None:
        if vars(function):  # such as what a decorator wraps, or the overloads of `singledispatch`
            self._pending.append(vars(function).get("__wrapped__") if is_ours(function) else vars(function))
        if not self._is_users(function):
            return
        self.function(function)
        self._pending += (function.__defaults__, function.__kwdefaults__)
        self._follow_paths(function.__code__, functools.partial(self.name, function))

    def _visit_attribute(self, owner: Any, name: str) -> None:
        declared = member(owner if isinstance(owner, type) else type(owner), name)
        is_present = declared is not ABSENT or name in getattr(owner, "__dict__", ())
        if is_present or not self._mentioned.isdisjoint(("getattr", "hasattr")):
            self._pending += (declared, self._stored_attribute(owner, name))

    def _follow_paths(self, code: CodeType, look_up: Callable[[str], Any]) -> None:
        """Reads `config.SIZES[0]` step by step, so that the rest of `config` is free to change."""
        self._mentioned |= bytecode.mentions(code)
        for name, *steps in bytecode.paths(code):
            value = look_up(name)
            for step in steps:
                is_key = isinstance(step, bytecode.Key)
                if not is_key and not isinstance(value, ModuleType):
                    break
                found = self._stored_item(value, step.value) if is_key else self._stored_attribute(value, step)
                if found is _COMPUTED:
                    break
                value = found
            self._pending.append(value)

    def _special_methods(self, cls: type) -> Iterator[str]:
        """Those that the user wrote. Python calls them where no code names them."""
        for base in cls.__mro__:
            for name, value in vars(base).items():
                function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
                is_special = name.startswith("__") and name not in _CONSTRUCTORS
                if is_special and isinstance(function, FunctionType) and self._is_users(function):
                    yield name

    def _is_users(self, function: FunctionType) -> bool:
        if is_ours(function) or function.__code__.co_filename.startswith(("<string>", "<frozen")):
            return False
        return not bytecode.is_installed(function) or bytecode.package_of(function) == self._package


_COMPUTED = object()
"""Stands for a value that is not stored anywhere."""


def is_ours(value: Any) -> bool:
    """Whether a function, a module, a class or an instance is Tilewright's, and so never changes."""
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        name = value.__name__
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return isinstance(name, str) and name.partition(".")[0] == bytecode.PACKAGE


def _is_frozen(value: Any) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return isinstance(value, tuple) or (options is not None and options.frozen)


def _fixed_parts(value: Any) -> Iterable[Any]:
    """What a value holds for good."""
    if type(value) in _ATOMS or is_ours(value):
        return ()
    match value:
        case tuple() | frozenset():
            return value
        case MethodType():
            return value.__func__, value.__self__
        case MappingProxyType():
            return gc.get_referents(value)  # the only way to the mapping behind it
        case functools.partial():
            return value.func, value.args, value.keywords
        case staticmethod() | classmethod():
            return (value.__func__,)
        case property():
            return (value.fget,)
        case functools.cached_property():
            return (value.func,)
    return [getattr(value, field.name, None) for field in dataclasses.fields(value)] if _is_frozen(value) else ()


class Scope(Mapping[str, Any]):
    """The names that a host function takes from outside. An empty cell gives `unbound`."""

    def __init__(self, function: FunctionType, unbound: Any) -> None:
        self._function = function
        self._unbound = unbound

    def __getitem__(self, name: str) -> Any:
        value = reads().name(self._function, name)
        if value is not ABSENT:
            return value
        return self._unbound if name in self._function.__code__.co_freevars else self._function.__globals__[name]

    def __iter__(self) -> Iterator[str]:
        return iter({*self._function.__code__.co_freevars, *self._function.__globals__})

    def __len__(self) -> int:
        return sum(1 for _ in self)


_ACTIVE: ContextVar[Reads | None] = ContextVar("reads", default=None)


def reads() -> Reads:
    """Where to report a read. Outside `recording`, nobody keeps it."""
    return _ACTIVE.get() or Reads()


@contextmanager
def recording(kernel: FunctionType) -> Iterator[Reads]:
    """Gathers the reads of the translations in this block."""
    token = _ACTIVE.set(record := Reads(bytecode.package_of(kernel)))
    try:
        yield record
    finally:
        _ACTIVE.reset(token)
