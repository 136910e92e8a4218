"""The generated declarations, against what a compiler makes of tidegate.h."""

import ctypes
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from tidegate import _abi, _c

HEADER = Path(__file__).parents[2] / "embed/tidegate.h"
STRUCTS = {name: value for name, value in vars(_abi).items() if name.startswith("tg_")}


def assert_compiler_agrees(claims):
    """Each claim is a constant expression in C++."""
    source = "".join(f"static_assert({claim});\n" for claim in claims)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++20", "-xc++", "-fsyntax-only", "-include", "type_traits", "-include", HEADER]
    ran = subprocess.run([*compiler, *flags, "-"], input=source, text=True, capture_output=True)
    assert source and ran.returncode == 0, ran.stderr


def layout_claims():
    for name, struct in STRUCTS.items():
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        yield f"alignof({name}) == {ctypes.alignment(struct)}"
        for field, kind in struct._fields_:
            member = f"{name}::{field}"
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"sizeof({member}) == {ctypes.sizeof(kind)}"
            # These are the codes of the `struct` module.
            code = getattr(kind, "_type_", None)
            yield f"std::is_floating_point_v<decltype({member})> == {int(code in [*'fd'])}"
            yield f"std::is_unsigned_v<decltype({member})> == {int(code in [*'BHILQ'])}"


def test_structs_have_the_compilers_layout():
    assert_compiler_agrees(layout_claims())


def test_constants_have_the_compilers_values():
    constants = {name: value for name, value in vars(_abi).items() if name.startswith("TG_")}
    assert_compiler_agrees(f"{name} == {value}" for name, value in constants.items())


def test_a_struct_knows_its_size_and_refuses_a_misspelt_field():
    assert _abi.tg_plan().struct_size == ctypes.sizeof(_abi.tg_plan)
    with pytest.raises(AttributeError, match="resident_byte"):
        _abi.tg_plan(resident_byte=1)


def test_a_status_becomes_an_exception_and_any_other_result_is_returned():
    with pytest.raises(ValueError, match="much"):
        _c.api.tg_parse_size(b"much", ctypes.byref(ctypes.c_uint64()))
    assert _c.api.tg_recurrent_depth(0, 1 << 40, 1 << 40, 0) == 1 << 40
    assert _c.api.tg_learning_rate_factor(0, 10, 4, 0, 0.0) == 0.25
