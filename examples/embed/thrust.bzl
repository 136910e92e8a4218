"""Compiles a Thrust program with nvcc, to an object for a cc_binary's `srcs`."""

# buildifier: disable=native-cc-common
# buildifier: disable=native-cc-info
def _nvcc_object_impl(ctx):
    headers = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    output = ctx.actions.declare_file(ctx.label.name + ".o")
    args = ctx.actions.args()
    args.add_all(["-c", "-std=c++17", "-Werror=all-warnings", "-Xcompiler=-fPIC"])

    # Each architecture would compile Thrust again. The driver compiles this PTX for any GPU.
    args.add("-gencode=arch=compute_75,code=compute_75")

    # nvcc finds its own CCCL.
    args.add_all(headers.defines, format_each = "-D%s")
    args.add_all(headers.includes, format_each = "-I%s")
    args.add_all([ctx.file.src, "-o", output])
    ctx.actions.run(
        executable = ctx.file._nvcc,
        arguments = [args],
        inputs = depset([ctx.file.src], transitive = [headers.headers]),
        outputs = [output],
        mnemonic = "CudaCompile",
        progress_message = "Compiling %{label} for CUDA",
    )
    return [DefaultInfo(files = depset([output]))]

# buildifier: disable=native-cc-info
nvcc_object = rule(
    implementation = _nvcc_object_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "src": attr.label(allow_single_file = [".cu"]),
        "_nvcc": attr.label(default = "@tidegate_nvcc//:nvcc", allow_single_file = True),
    },
)
