"""Runs clang-tidy as one cached action a file, in the configuration that the build uses."""

load(":precompiled.bzl", "CLANG_SETUP")

# The tools sit beside the compiler. A header is reported under its own name, not its link's.
_COMMAND = CLANG_SETUP + """stamp=$2
shift 2
if ! "$root/bin/clang-tidy" "$@" "${clang[@]}" >"$stamp" 2>&1; then
  sed -E -e "s|$PWD/||" -e 's|[^ ]*/_virtual_includes/[^/]*/tidegate/||' \
    -e '/^[0-9]+ warnings? generated/d' "$stamp" >&2
  exit 1
fi
"""

def _own_files(ctx, extensions):
    files = getattr(ctx.rule.files, "srcs", []) + getattr(ctx.rule.files, "hdrs", [])
    return [file for file in files if file.is_source and file.extension in extensions]

def _compiler_flags(ctx, context):
    flags = ctx.actions.args()
    flags.add_all(["-xc++", "-std=c++20", "-iquote."])
    flags.add_all([flag for flag in ctx.rule.attr.copts if flag[:2] in ["-D", "-I", "-m"]])
    flags.add_all(context.defines, format_each = "-D%s")
    flags.add_all(ctx.rule.attr.local_defines, format_each = "-D%s")
    flags.add_all(context.includes, format_each = "-I%s")
    flags.add_all(context.quote_includes, before_each = "-iquote")
    flags.add_all(context.system_includes, before_each = "-isystem")
    return flags

def _clang_tidy_impl(target, ctx):
    if ctx.rule.kind not in ["cc_binary", "cc_library", "cc_test"]:
        return []
    if "sealed" in ctx.rule.attr.tags:
        # All files of a tg_sealed_library belong to its internal target.
        return [OutputGroupInfo(clang_tidy = ctx.rule.attr.implementation_deps[0][OutputGroupInfo].clang_tidy)]
    users = [target] + ctx.rule.attr.deps + getattr(ctx.rule.attr, "implementation_deps", [])
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [user[CcInfo].compilation_context for user in users if CcInfo in user],
    )
    flags = _compiler_flags(ctx, context)
    precompiled = ctx.file._test_headers if ctx.rule.kind == "cc_test" else ctx.file._headers
    flags.add("-include-pch", precompiled)
    sources = _own_files(ctx, ["cc"])
    headers = _own_files(ctx, ["h"])

    # Parsing is most of the cost, so x.h is checked along with x.cc, and alone only without one.
    stems = [source.path.removesuffix(".cc") for source in sources]
    lone_headers = [header for header in headers if header.path.removesuffix(".h") not in stems]
    own_headers = "(^|/)(%s)$" % "|".join([header.path for header in headers]) if headers else "^$"

    stamps = []
    for file in sources + lone_headers:
        stamp = ctx.actions.declare_file("_clang_tidy/%s/%s.log" % (ctx.label.name, file.path))
        options = ctx.actions.args()
        options.add(ctx.attr._cc_toolchain[cc_common.CcToolchainInfo].compiler_executable)
        options.add_all([stamp, "--quiet", "--header-filter=" + own_headers])
        options.add_all(["--config-file", ctx.file._config, file, "--"])
        ctx.actions.run_shell(
            command = _COMMAND,
            arguments = [options, flags],
            inputs = depset([file, ctx.file._config, precompiled] + headers, transitive = [context.headers]),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Linting " + file.short_path,
            use_default_shell_env = True,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attr_aspects = ["implementation_deps"],
    attrs = {
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_headers": attr.label(default = ":lint_headers", allow_single_file = True),
        "_test_headers": attr.label(default = ":lint_test_headers", allow_single_file = True),
    },
)
