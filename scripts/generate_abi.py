"""Prints the ctypes declarations of a C header, as clang understands it. `./dev abi` runs this.

clang's syntax tree spells the type of a field or a function as text, but gives that of a typedef
as a tree. So each of them is also declared as a typedef, and no C is parsed here.
"""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any

Node = dict[str, Any]

PREAMBLE = '''"""The declarations of embed/tidegate.h. Generated: do not edit, but run `./dev abi`.

A function takes any pointer other than a string as `c_void_p`, which accepts a handle, an address,
an array, `ctypes.byref()` and None.
"""

import ctypes
from collections.abc import Callable
from typing import Any


class Struct(ctypes.Structure):
    """It has no `__dict__`, so a misspelt field is an error."""

    __slots__ = ()


class SizedStruct(Struct):
    """A struct that sets its own `struct_size`."""

    __slots__ = ()

    def __init__(self, **fields: object) -> None:
        super().__init__(ctypes.sizeof(self), **fields)

'''

FUNCTIONS = '''
class Functions:
    """The library's functions. One that returns a status gives that to `check` instead."""

    def __init__(self, library: ctypes.CDLL, check: Callable[[int], None]) -> None:
        def bind(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
            function = library[name]
            function.restype, function.argtypes = result, arguments
            return function
'''

# By the name of a typedef or a built-in type. Any other typedef stands for what it names.
SCALARS = {
    "void": "None",
    **{name: f"ctypes.c_{name}" for name in ("char", "int", "float", "double", "size_t")},
    **{f"{u}int{n}_t": f"ctypes.c_{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)},
}


def parse(clang: str, header: str, probes: Iterable[str] = ()) -> list[Node]:
    """The declarations at the top level of the header, and then those of the probes."""
    flags = ["-xc", "-ffreestanding", "-fsyntax-only", "-Xclang", "-ast-dump=json"]
    tree = subprocess.check_output(
        [clang, *flags, "-include", header, "-"], input="\n".join(probes), text=True
    )
    return list(json.loads(tree)["inner"])


def children(node: Node, kind: str) -> list[Node]:
    return [child for child in node.get("inner", ()) if child["kind"] == kind]


def name_of(node: Node) -> str:
    return str(node["decl"]["name"] if "decl" in node else node["type"]["qualType"])


def resolve(node: Node) -> Node:
    """The type behind any qualifiers, parentheses and typedefs that ctypes does not know."""
    while node["kind"] in ("QualType", "ParenType", "TypeOfExprType", "TypedefType"):
        if name_of(node) in SCALARS:
            break
        node = node["inner"][-1]
    return node


class Types:
    """Spells C types for ctypes. `structs` are the names of those that have fields."""

    def __init__(self, structs: Iterable[str]) -> None:
        self._structs = set(structs)

    def field(self, node: Node) -> str:
        node = resolve(node)
        if node["kind"] == "PointerType":
            return self._pointer(node["inner"][0])
        if node["kind"] == "ConstantArrayType":
            return f"{self.field(node['inner'][0])} * {node['size']}"
        name = name_of(node)
        if name not in SCALARS and name not in self._structs:
            sys.exit(f"{sys.argv[0]} has no ctypes type for {name}. Add one to SCALARS.")
        return SCALARS.get(name, name)

    def signature(self, function: Node) -> list[str]:
        """The result's type, and then the parameters'."""
        spelt = map(self.field, function["inner"])
        pointers = "ctypes.POINTER", "ctypes.CFUNCTYPE"
        return ["ctypes.c_void_p" if each.startswith(pointers) else each for each in spelt]

    def _pointer(self, qualified: Node) -> str:
        target = resolve(qualified)
        if target["kind"] == "FunctionProtoType":
            return f"ctypes.CFUNCTYPE({', '.join(self.signature(target))})"
        name = name_of(target)
        if name == "char" and qualified.get("qualifiers") == "const":
            return "ctypes.c_char_p"
        if name == "void" or (target["kind"] == "RecordType" and name not in self._structs):
            return "ctypes.c_void_p"
        return f"ctypes.POINTER({self.field(target)})"


def constants(enum: Node) -> Iterator[tuple[str, int]]:
    value = -1
    for constant in children(enum, "EnumConstantDecl"):
        # A value that is written out may be under a conversion.
        given = constant.get("inner", [{}])[0]
        while "inner" in given and given["kind"] != "ConstantExpr":
            given = given["inner"][0]
        value = int(given.get("value", value + 1))
        yield constant["name"], value


def module(clang: str, header: str) -> Iterator[str]:
    unit = {"inner": parse(clang, header)}
    structs = {
        record["name"]: [field["name"] for field in children(record, "FieldDecl")]
        for record in children(unit, "RecordDecl")
        if record.get("name", "").startswith("tg_") and record.get("completeDefinition")
    }
    functions = [function["name"] for function in children(unit, "FunctionDecl")]
    members = [f"((struct {name}*)0)->{field}" for name in structs for field in structs[name]]
    expressions = members + functions
    probes = (f"typedef __typeof__({each}) probe{n};" for n, each in enumerate(expressions))
    # They are taken below in the order of `expressions`.
    trees = (
        resolve(probe["inner"][0]) for probe in parse(clang, header, probes)[-len(expressions) :]
    )
    types = Types(structs)

    yield PREAMBLE
    for enum in children(unit, "EnumDecl"):
        yield from (f"{name} = {value}" for name, value in constants(enum))
        yield ""
    for name, fields in structs.items():
        yield f"class {name}({'SizedStruct' if fields[0] == 'struct_size' else 'Struct'}):"
        yield "    __slots__ = ()"
        yield "    _fields_ = ["
        yield from (f'        ("{field}", {types.field(next(trees))}),' for field in fields)
        yield "    ]"
    yield FUNCTIONS
    for name, function in zip(functions, trees, strict=True):
        result, *parameters = types.signature(function)
        if name_of(function["inner"][0]) == "tg_status":
            result = "check"
        yield f'        self.{name} = bind("{name}", {", ".join([result, *parameters])})'


if __name__ == "__main__":
    print(*module(*sys.argv[1:]), sep="\n")
