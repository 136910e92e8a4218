"""Precompiles the system headers that most files include, for the tests and for lint.

The library itself is compiled without them, so an include that it lacks is still an error.
"""

_HEADERS = [
    "algorithm",
    "atomic",
    "chrono",
    "condition_variable",
    "deque",
    "filesystem",
    "functional",
    "map",
    "memory",
    "mutex",
    "optional",
    "span",
    "string",
    "thread",
    "vector",
    "absl/container/btree_map.h",
    "absl/container/flat_hash_map.h",
    "absl/container/inlined_vector.h",
    "absl/functional/any_invocable.h",
    "absl/functional/function_ref.h",
    "absl/status/statusor.h",
    "absl/strings/str_cat.h",
    "absl/strings/str_format.h",
    "absl/time/time.h",
]

_TOOLCHAIN = attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain")

# Sets $root, and $clang to the flags that make clang use the toolchain whose compiler is in $1.
CLANG_SETUP = """set -eu
root=${1%/bin/*}
clang=(--gcc-toolchain="$root" --target=x86_64-conda-linux-gnu
  --sysroot="$root/x86_64-conda-linux-gnu/sysroot")
"""

def _write_header(ctx, names):
    header = ctx.actions.declare_file(ctx.label.name + ".h")
    ctx.actions.write(header, "".join(["#include <%s>\n" % name for name in names]))
    return header

def _for_gcc_impl(ctx):
    toolchain = ctx.attr._cc_toolchain[cc_common.CcToolchainInfo]
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )

    # The sanitizers' clang gets an empty header.
    is_gcc = toolchain.compiler_executable.endswith("gcc")
    files = [_write_header(ctx, _HEADERS + ctx.attr.extra if is_gcc else [])]
    if is_gcc:
        files.append(ctx.actions.declare_file(files[0].basename + ".gch"))
        features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)

        # gcc reads the header itself where a file's flags differ from these.
        flags = cc_common.get_memory_inefficient_command_line(
            feature_configuration = features,
            action_name = "c++-compile",
            variables = cc_common.create_compile_variables(
                feature_configuration = features,
                cc_toolchain = toolchain,
                user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + ctx.attr.copts,
                system_include_directories = context.system_includes,
                use_pic = True,
            ),
        )
        ctx.actions.run(
            executable = toolchain.compiler_executable,
            arguments = flags + ["-xc++-header", files[0].path, "-o", files[1].path],
            inputs = depset(files[:1], transitive = [context.headers]),
            outputs = files[1:],
            mnemonic = "Precompile",
            use_default_shell_env = True,
        )
    own = cc_common.create_compilation_context(headers = depset(files))
    return [CcInfo(compilation_context = cc_common.merge_compilation_contexts(compilation_contexts = [own, context]))]

headers_for_gcc = rule(
    doc = "A library with the header <package>/<name>.h, for the flag -include.",
    implementation = _for_gcc_impl,
    attrs = {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "extra": attr.string_list(doc = "More headers."),
        "_cc_toolchain": _TOOLCHAIN,
    },
    fragments = ["cpp"],
)

# The result names its sources, so none of them may be in this action's sandbox.
_FOR_CLANG = CLANG_SETUP + """
"$root/bin/clang-22" "${clang[@]}" -isystem "$root/include" -std=c++20 -fpch-instantiate-templates \\
  -Xclang -fno-pch-timestamp -xc++-header - -o "$3" <"$2"
"""

def _for_clang_impl(ctx):
    header = _write_header(ctx, _HEADERS + ctx.attr.extra)
    output = ctx.actions.declare_file(ctx.label.name + ".pch")
    ctx.actions.run_shell(
        command = _FOR_CLANG,
        arguments = [ctx.attr._cc_toolchain[cc_common.CcToolchainInfo].compiler_executable, header.path, output.path],
        inputs = [header],
        outputs = [output],
        mnemonic = "Precompile",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([output]))]

headers_for_clang = rule(
    doc = "A file for the flag -include-pch.",
    implementation = _for_clang_impl,
    attrs = {
        "extra": attr.string_list(doc = "More headers."),
        "_cc_toolchain": _TOOLCHAIN,
    },
)
