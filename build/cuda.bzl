"""Compiles CUDA: the library's kernels, to embedded fatbins that link no CUDA, and examples, to objects."""

load(":rules.bzl", "tg_library")

# Machine code for the first GPU of each family up to Hopper.
_MACHINE_CODE = ["-gencode=arch=compute_%d,code=sm_%d" % (sm, sm) for sm in [75, 80, 90]]

# The driver compiles this for any GPU that has no machine code.
_PTX = "-gencode=arch=compute_75,code=compute_75"

_HEADER = """#ifndef {guard}
#define {guard}

namespace tidegate::internal {{
alignas(16) extern const unsigned char {symbol}[];
}}  // namespace tidegate::internal

#endif  // {guard}
"""

_EMBED = """set -eu
{
  echo "namespace tidegate::internal { alignas(16) extern const unsigned char $1[] = {"
  od -An -v -tu1 "$2" | sed 's/[0-9][0-9]*/&,/g'
  echo "}; }"
} >"$3"
"""

# The attributes that _nvcc() reads.
_NVCC_ATTRS = {
    "deps": attr.label_list(providers = [CcInfo]),
    "src": attr.label(allow_single_file = [".cu"]),
    "_nvcc": attr.label(default = "@tidegate_nvcc//:nvcc", allow_single_file = True),
}

def _nvcc(ctx, extension, flags):
    """Compiles `src` with the headers of `deps`, and returns the output file."""
    headers = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    output = ctx.actions.declare_file(ctx.label.name + extension)
    args = ctx.actions.args()
    args.add_all(flags + ["-Werror=all-warnings"])
    args.add_all(headers.defines, format_each = "-D%s")
    args.add_all(headers.includes, format_each = "-I%s")
    args.add_all(headers.system_includes, before_each = "-isystem")
    args.add_all([ctx.file.src, "-o", output])
    ctx.actions.run(
        executable = ctx.file._nvcc,
        arguments = [args],
        inputs = depset([ctx.file.src], transitive = [headers.headers]),
        outputs = [output],
        mnemonic = "CudaCompile",
        progress_message = "Compiling %{label} for CUDA",
    )
    return output

def _object_impl(ctx):
    # Each further architecture would compile the program's templates again.
    output = _nvcc(ctx, ".o", ["-c", "-std=c++17", "-Xcompiler=-fPIC", _PTX])
    return [DefaultInfo(files = depset([output]))]

tg_cuda_object = rule(
    implementation = _object_impl,
    doc = "Compiles a program for the CUDA runtime, such as Thrust's, to an object for a binary's `srcs`.",
    attrs = _NVCC_ATTRS,
)

def _image_impl(ctx):
    fatbin = _nvcc(ctx, ".fatbin", _MACHINE_CODE + [
        _PTX,
        "-fatbin",
        "-std=c++20",
        "--expt-relaxed-constexpr",
        # Fused multiply-adds would round differently from the same body on the processor.
        "-fmad=false",
        # The stand-in driver looks for entry points in the image.
        "-no-compress",
    ])
    ctx.actions.run_shell(
        command = _EMBED,
        arguments = [ctx.attr.symbol, fatbin.path, ctx.outputs.source.path],
        inputs = [fatbin],
        outputs = [ctx.outputs.source],
        mnemonic = "CudaEmbed",
        use_default_shell_env = True,
    )
    guard = "TIDEGATE_%s_" % ctx.outputs.header.short_path.removeprefix("../").upper()
    guard = "".join([c if c.isalnum() else "_" for c in guard.elems()])
    ctx.actions.write(ctx.outputs.header, _HEADER.format(guard = guard, symbol = ctx.attr.symbol))

_image = rule(
    implementation = _image_impl,
    attrs = _NVCC_ATTRS | {
        "header": attr.output(),
        "source": attr.output(),
        "symbol": attr.string(),
    },
)

def tg_cuda_kernel(name, src, symbol, deps = [], testonly = False, **kwargs):
    """A library whose header "tidegate/<package>/<name>.h" declares the compiled image of `src`.

    Args:
      name: The library.
      src: A .cu file that uses TG_CUDA_ENTRY_POINT once or more.
      symbol: The name of the image in tidegate::internal, for Kernel::cuda_image.
      deps: The libraries whose headers `src` includes.
      testonly: As for any rule.
      **kwargs: Passed to the library.
    """
    _image(
        name = name + "_sources",
        src = src,
        symbol = symbol,
        header = name + ".h",
        source = name + ".cc",
        deps = deps + [Label("//device/cuda:kernel_body")],
        testonly = testonly,
    )
    tg_library(name = name, srcs = [name + ".cc"], hdrs = [name + ".h"], testonly = testonly, **kwargs)
