"""Lets Inductor compile quickly, and for the emulated GPU, which cannot run Triton.

There the wrapper is Inductor's own for CUDA, with its allocations, alignment checks and CUDA
graphs. Only the kernels differ: they are its C++ ones, behind a launcher that is called as Triton's
is, and that like Triton's uses nothing of a tensor's memory but what `data_ptr()` gives.
"""

import functools

import torch
from devices import EMULATED


class Launcher:
    def __init__(self, argument_types, kernel):
        self._writes = [not kind.startswith("const ") for kind in argument_types]
        self._kernel = kernel

    def run(self, *arguments, stream):
        assert stream == torch.cuda.current_stream().cuda_stream
        on_device = {i: _bytes_at(x) for i, x in enumerate(arguments) if torch.is_tensor(x)}
        on_host = {i: memory.cpu() for i, memory in on_device.items()}
        self._kernel(*(on_host.get(i, x) for i, x in enumerate(arguments)))
        for i, memory in on_device.items():
            if self._writes[i]:
                memory.copy_(on_host[i])


def _bytes_at(tensor):
    """A tensor that no pager or total knows, from this one's address to its storage's end."""
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    memory = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, size)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(memory)


@functools.cache
def prepare():
    """For the rest of the process."""
    from torch._inductor import async_compile, codecache, config, scheduler
    from torch._inductor.codegen import common, cpp, wrapper

    # Scalar kernels compile several times as fast, and need no probes of the processor.
    config.cpp.vec_isa_ok = False
    if not EMULATED:
        return

    def call_kernel(self, name, arguments, *, device=None, graph_name="", **_):
        stream = wrapper.PythonWrapperCodegen.write_get_raw_stream(self, device.index, graph_name)
        self.writeline(f"{name}.run({', '.join(map(str, arguments))}, stream={stream})")

    def compile_kernel(_, argument_types, source):
        kernel = codecache.CppPythonBindingsCodeCache.load_pybinding(argument_types, source)
        return Launcher(argument_types, kernel)

    common.register_backend_for_device("cuda", cpp.CppScheduling, wrapper.PythonWrapperCodegen)
    config.loop_ordering_after_fusion = False  # The C++ backend cannot follow it.
    scheduler.has_triton = lambda: True
    wrapper.PythonWrapperCodegen._generate_kernel_call_helper = call_kernel
    async_compile.AsyncCompile.cpp_pybinding = compile_kernel
