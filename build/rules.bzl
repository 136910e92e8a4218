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

def tg_sealed_library(name, hdrs, internal_hdrs, deps, internal_deps = [], internal_visibility = None, visibility = None, **kwargs):
    """A library whose internal headers its users cannot include.

    It makes two targets. `<name>_internal` compiles the code and has every header. `<name>` links
    that, and has only the public headers.

    Args:
      name: The public target.
      hdrs: The public headers, and the internal ones that they include.
      internal_hdrs: The other headers.
      deps: What both targets depend on.
      internal_deps: The `_internal` targets of other libraries whose internal headers it includes.
      internal_visibility: Who may depend on `<name>_internal`, besides this package.
      visibility: Who may depend on `<name>`.
      **kwargs: Passed to `<name>_internal`, such as `srcs`.
    """
    tg_library(
        name = name + "_internal",
        hdrs = hdrs + [header for header in internal_hdrs if header not in hdrs],
        deps = deps + internal_deps,
        visibility = internal_visibility or ["//visibility:private"],
        **kwargs
    )
    tg_library(
        name = name,
        hdrs = hdrs,
        deps = deps,
        implementation_deps = [name + "_internal"],
        tags = ["sealed"],
        visibility = visibility,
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
