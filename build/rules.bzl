"""The C++ rules with this project's warnings and include prefix."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

_COPTS = [
    "-Wall",
    "-Wextra",
    # Designated initialisers leave the other options at their defaults.
    "-Wno-missing-field-initializers",
    # gcc 12 reports it falsely inside Abseil's containers.
    "-Wno-maybe-uninitialized",
    "-fno-semantic-interposition",
]

# Test code compiles three times faster unoptimised; the library under test stays optimised.
TEST_COPTS = ["-O0", "-U_FORTIFY_SOURCE"]

def project_copts():
    """Warnings are errors only here: a project that depends on this one may have a newer compiler."""
    return _COPTS + (["-Werror"] if native.repository_name() == "@" else [])

def tg_library(name, copts = [], **kwargs):
    """A library whose headers are included as "tidegate/<package>/<file>"."""
    cc_library(
        name = name,
        copts = project_copts() + copts,
        include_prefix = "tidegate/" + native.package_name(),
        strip_include_prefix = "/" + native.package_name(),
        **kwargs
    )

def tg_test_library(name, copts = [], **kwargs):
    """Code that tests share."""
    tg_library(name = name, copts = TEST_COPTS + copts, testonly = True, **kwargs)

def tg_binary(name, copts = [], **kwargs):
    cc_binary(name = name, copts = project_copts() + copts, **kwargs)

def tg_test(name, copts = [], deps = [], size = "small", **kwargs):
    cc_test(
        name = name,
        copts = project_copts() + TEST_COPTS + ["-include", "build/test_headers.h"] + copts,
        size = size,
        deps = deps + ["//build:test_headers", "@com_google_googletest//:gtest_main"],
        **kwargs
    )
