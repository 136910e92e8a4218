"""PyTorch, CuPy and Numba take turns with the same memory, under one budget."""

import cupy
import tidegate.cupy
import tidegate.numba
import tidegate.torch
import torch
from numba import cuda

pool = tidegate.cupy.install_allocator("1GiB")[0]
tidegate.numba.install_allocator()
tidegate.torch.install_allocator()

size = 768 << 20
tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
del tensor
array = cupy.empty(size, "uint8")
del array
array = cuda.device_array(size, "uint8")
print(f"The pool has held {pool.stats()['peak_reserved_bytes'] >> 20} MiB.")
