"""Stands for a project's own Abseil. Code that is compiled against it sees OWN_ABSEIL."""

_BUILD = """
cc_library(
    name = "all",
    hdrs = glob(["include/**"]),
    defines = ["OWN_ABSEIL"],
    includes = ["include"],
    linkopts = {linkopts},
    visibility = ["//visibility:public"],
)
"""

_ALIAS = 'alias(name = "{}", actual = "//:all", visibility = ["//visibility:public"])\n'

def _own_abseil_impl(ctx):
    lib = ctx.attr.prefix + "/lib"
    ctx.symlink(ctx.attr.prefix + "/include/absl", "include/absl")
    linkopts = ["-L" + lib, "-Wl,-rpath," + lib, "-Wl,--as-needed"]
    targets = []
    for file in ctx.path(lib).readdir():
        if file.basename.startswith("libabsl_") and file.basename.endswith(".so"):
            linkopts.append("-l:" + file.basename)
    ctx.file("BUILD.bazel", _BUILD.format(linkopts = linkopts))

    # Abseil's pkg-config modules have the names of its Bazel targets.
    for file in ctx.path(lib + "/pkgconfig").readdir():
        if file.basename.startswith("absl_"):
            targets.append(file.basename.removeprefix("absl_").removesuffix(".pc"))
    aliases = "".join([_ALIAS.format(target) for target in targets])
    for package in ctx.path("include/absl").readdir():
        ctx.file("absl/%s/BUILD.bazel" % package.basename, aliases)

own_abseil = repository_rule(
    implementation = _own_abseil_impl,
    attrs = {"prefix": attr.string(doc = "Where an Abseil is installed.")},
)
