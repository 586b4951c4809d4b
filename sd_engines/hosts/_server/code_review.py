"""Finds all the code that a model's forward pass can run, and checks where each piece comes from.

The review starts at each layer's `forward`. From a function's bytecode it learns which attributes and
globals the function reads, and goes on to the methods and functions of those names. So it needs no list of
the helpers that each release of each library has, and a patch to code that the pass never reaches, such as
`load_state_dict`, costs the user nothing.

A function passes if it is the host's own, or if it is a library's and stands where the library put it.
"""

import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from .bytecode import has_its_own_defaults, source_of, uses_of

_ENTRY_POINTS = frozenset(
    {"forward", "__call__", "_call_impl", "_wrapped_call_impl", "__getattr__", "__getattribute__"}
    | {"__getitem__", "__iter__", "__len__"}  # a container gives its layers through these
)
HOUSEKEEPING = frozenset(vars(torch.nn.Module)) - _ENTRY_POINTS
"""A forward pass calls `to` and `float` on tensors, and not on layers, where hosts often wrap them."""
_TENSOR_OPERATORS = frozenset(
    f"__{form}{name}__"
    for name in ("add", "sub", "mul", "truediv", "matmul", "pow")
    for form in ("", "r", "i")
) | {"__neg__", "__getitem__"}
_NAMES_OF_TORCH = ("torch", "th", "nn", "F")
"""Extensions put objects of their own under these names, to change one function for one file."""
_NOT_FOLLOWED = ("comfy_kitchen", "einops", "sd_engines", "torch", "xformers")
"""The functions of these packages are checked, but not the plumbing and kernels that they call."""
_PARTS_OF_TORCH_WITH_MATHS = ("torch.nn.functional", "torch.nn.modules.")
_BUILT_IN_MATHS = (torch._C._nn, math)
"""Layers compute with these modules, which have no file among the libraries' to tell whose they are."""
_SHARED_BY_EXTENSIONS = "scripts"
_PREFIX = re.compile("^(fft|linalg|special)_")
"""`torch.fft.fftn` calls itself `fft_fftn`."""
_SAME_FUNCTIONS = {("nonlinearity", "silu")}
"""Pairs of equal functions. AUTOMATIC1111 puts the second of each in the place of the first."""


class Fault(NamedTuple):
    name: str
    """The name under which the code was found."""
    file: str | None
    """Where foreign code comes from. None for a library's function that stands in another's place."""


class Trust(NamedTuple):
    libraries: Sequence[Path]
    """A library's code is exact where it put it, and nowhere else: `F.silu = F.relu` is no longer torch."""
    host: Sequence[Path]
    """The host's code is exact under any name, as a WebUI's own attention optimisations are."""
    inside: Callable[[object], list[object] | None]
    """What a callable object of the host's calls in turn, if it is one."""


class CodeReview:
    def __init__(self, classes: Iterable[type], trust: Trust) -> None:
        """Reviews the methods of these classes, and all that they call."""
        self.classes = list(dict.fromkeys(base for cls in classes for base in cls.__mro__[:-1]))
        self.faults: list[Fault] = []
        self.names: set[str] = set()
        """The names of all the attributes that the reviewed code may read."""
        self.functions: dict[FunctionType, None] = {}
        self.bindings: dict[tuple[int, str], dict[str, Any]] = {}
        """The namespace of each global function that was reviewed, by its id and the function's name."""
        self.tables: list[Mapping[str, Any]] = [*map(vars, self.classes), vars(torch.Tensor)]
        """The namespaces in which any change may matter."""
        self._trust = trust
        self._is_library = functools.cache(functools.partial(_is_within, trust.libraries))
        self._is_host = functools.cache(functools.partial(_is_within, trust.host))
        self._paths_seen: set[tuple[int, tuple[str, ...]]] = set()
        self._add_names(_ENTRY_POINTS | _TENSOR_OPERATORS)
        for cls in self.classes:
            if not self._is_trusted(file := _file_of(cls)) and not _is_standard(cls):
                self.faults.append(Fault(cls.__name__, file))

    def reads(self, name: str) -> bool:
        """Whether the reviewed code may read this attribute from a layer."""
        return name in self.names and name not in HOUSEKEEPING

    def add_patch(self, layer: object, name: str, patch: object) -> None:
        """Reviews a function that one layer holds in place of its class's method."""
        owner = getattr(patch, "__self__", None)
        parts = self.add_function(name, patch)
        is_its_method = owner is layer and _belongs_to(parts, type(layer).__mro__)
        is_anothers = isinstance(owner, torch.nn.Module) and owner is not layer
        if is_anothers or not (is_its_method or self._has_host_code(parts)):
            self.faults.append(Fault(name, None))

    def add_hook(self, hook: object) -> None:
        if not self._has_host_code(self.add_function("a hook", hook)):
            self.faults.append(Fault("a hook", next(files_of(self._trust, hook), "built-in")))

    def add_function(
        self, name: str, function: object, home: ModuleType | None = None, follow: bool = True
    ) -> list[object]:
        """Checks only where the function comes from, and returns it with all that it wraps.

        Code from a package that `home` itself imports, such as einops, passes as well.
        """
        parts = list(unwrapped(self._trust, function))
        for part in filter(inspect.isfunction, parts):
            file, module = part.__code__.co_filename, str(part.__globals__.get("__name__"))
            if self._is_trusted(file):
                if follow:
                    self._follow(part, module)
            elif not _is_imported(module, home):
                self.faults.append(Fault(name, file))
        return parts

    def add_global(self, namespace: dict[str, Any], path: tuple[str, ...]) -> None:
        """Reviews what a dotted name, such as ("F", "gelu"), stands for in a module."""
        name, rest = path[0], path[1:]
        if name not in namespace or (id(namespace), path) in self._paths_seen:
            return
        self._paths_seen.add((id(namespace), path))
        value, home = namespace[name], sys.modules.get(str(namespace.get("__name__")))
        if callable(value) or inspect.ismodule(value) or name in (*_NAMES_OF_TORCH, "math"):
            self.bindings[id(namespace), name] = namespace
        if inspect.ismodule(value) and (value in _BUILT_IN_MATHS or self._is_trusted(_file_of(value))):
            if rest:
                self.add_global(vars(value), rest)
        elif name == "math":
            self.faults.append(Fault(name, None))
        elif name in _NAMES_OF_TORCH:
            self._add_stand_in_for_torch(name, value, rest)
        elif inspect.isclass(value):
            is_known = _is_standard(value) or self._is_trusted(_file_of(value))
            if not is_known and not _is_imported(value.__module__, home):
                self.faults.append(Fault(name, _file_of(value)))
        elif callable(value):
            parts = self.add_function(name, value, home)
            if not self._has_host_code(parts) and not _is_called(name, parts, home):
                self.faults.append(Fault(name, None))
        elif rest and not inspect.ismodule(value) and callable(getattr(value, "__dict__", {}).get(rest[0])):
            # AUTOMATIC1111 keeps the methods that it has replaced on such an object.
            self.bindings[id(namespace), name] = namespace
            self.bindings[id(vars(value)), rest[0]] = vars(value)
            self.add_function(rest[0], vars(value)[rest[0]], home)

    def _add_stand_in_for_torch(self, name: str, value: object, rest: tuple[str, ...]) -> None:
        self.tables += [vars(type(value)), getattr(value, "__dict__", {})]
        if rest and (function := inspect.getattr_static(value, rest[0], None)):
            self.add_function(rest[0], function)
        if self._is_host(file := _file_of(value if inspect.ismodule(value) else type(value))):
            self.add_global(vars(torch), rest or ("cat",))
        else:
            self.faults.append(Fault(name, file))

    def _add_names(self, names: frozenset[str]) -> None:
        new = names - self.names
        self.names |= new
        for name in new & vars(torch.Tensor).keys():
            self.add_function(name, vars(torch.Tensor)[name], follow=False)
        for cls in self.classes:
            for name in sorted((new - HOUSEKEEPING) & vars(cls).keys()):
                self._add_member(cls, name)

    def _add_member(self, cls: type, name: str) -> None:
        member = vars(cls)[name]
        is_code = callable(member) or isinstance(member, property | classmethod)
        if not is_code and hasattr(type(member), "__get__") and not _is_standard(type(member)):
            self.add_function(name, type(member).__get__, sys.modules.get(cls.__module__))
        if not is_code or inspect.isclass(member) or _is_standard(cls):
            return
        parts = self.add_function(name, member, sys.modules.get(cls.__module__), cls is not torch.nn.Module)
        is_abstract = getattr(member, "__name__", "") == "_forward_unimplemented"
        if not (is_abstract or _belongs_to(parts, [cls]) or self._has_host_code(parts)):
            self.faults.append(Fault(f"{cls.__name__}.{name}", None))

    def _follow(self, function: FunctionType, module: str) -> None:
        if function in self.functions:
            return
        self.functions[function] = None
        if module.partition(".")[0] not in _NOT_FOLLOWED or module.startswith(_PARTS_OF_TORCH_WITH_MATHS):
            if self._is_library(function.__code__.co_filename) and not has_its_own_defaults(function):
                self.faults.append(Fault(function.__name__, None))
            uses = uses_of(function.__code__)
            for path in sorted(uses.globals):
                self.add_global(function.__globals__, path)
            self._add_names(uses.attributes)

    def _is_trusted(self, file: str) -> bool:
        return self._is_library(file) or self._is_host(file)

    def _has_host_code(self, parts: list[object]) -> bool:
        return any(self._is_host(x.__code__.co_filename) for x in filter(inspect.isfunction, parts))


def unwrapped(trust: Trust, *functions: object) -> Iterator[object]:
    """Each function, and each one that it wraps or holds in its closure."""
    pending = list(functions)
    seen: dict[int, object] = {}
    while pending:
        item = pending.pop()
        if isinstance(item, property):
            pending.append(item.fget)
        elif isinstance(item, classmethod | staticmethod) or inspect.ismethod(item):
            pending.append(item.__func__)
        elif id(item) not in seen and callable(item) and not inspect.isclass(item):
            seen[id(item)] = item
            yield item
            if inspect.isfunction(item):
                pending += _closure_of(item)
            elif isinstance(item, functools.partial):
                pending += (item.func, *item.args, *item.keywords.values())
            elif (inner := trust.inside(item)) is not None:
                pending += inner
            elif inspect.isfunction(call := type(item).__call__):
                pending.append(call)
            else:
                pending.append(getattr(item, "__wrapped__", None))  # as under `functools.cache`


def files_of(trust: Trust, *functions: object) -> Iterator[str]:
    return (x.__code__.co_filename for x in filter(inspect.isfunction, unwrapped(trust, *functions)))


def _closure_of(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue


def _belongs_to(parts: list[object], classes: Iterable[type]) -> bool:
    """Whether the function was written as a method of one of the classes."""
    prefixes = tuple(f"{cls.__qualname__}." for cls in classes)
    return _binds_nothing(parts) and any(getattr(x, "__qualname__", "").startswith(prefixes) for x in parts)


def _is_called(name: str, parts: list[object], home: ModuleType | None) -> bool:
    """Whether the module's own source could have bound the function to this name."""
    own_names = {_PREFIX.sub("", str(getattr(x, "__name__", ""))).strip("_") for x in parts}
    if _binds_nothing(parts) and any(x == name.strip("_") or (name, x) in _SAME_FUNCTIONS for x in own_names):
        return True
    source = source_of(home)
    return name in source.renamed or (name in source.assigned and home not in (torch, torch.nn.functional))


def _binds_nothing(parts: list[object]) -> bool:
    return not isinstance(parts[0], functools.partial) if parts else True


def _is_imported(module: str, home: ModuleType | None) -> bool:
    """Whether the module is from a package that `home` imports, or from its own."""
    package = module.partition(".")[0]
    if home and package == home.__name__.partition(".")[0] and package != _SHARED_BY_EXTENSIONS:
        return True
    return any(f"{module}.".startswith(f"{each}.") for each in source_of(home).modules)


def _is_standard(cls: type) -> bool:
    """Whether the object is Python's own. A class that `exec` makes also claims to be from `builtins`."""
    is_there = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    return is_there and cls.__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}


def _is_within(places: Sequence[Path], file: str) -> bool:
    return any(map(Path(file).is_relative_to, places))


def _file_of(item: Any) -> str:
    name = str(item.__module__ if inspect.isclass(item) else item.__name__)
    module = sys.modules.get(name) if inspect.isclass(item) else item
    return getattr(module, "__dict__", {}).get("__file__") or name
