"""Python imports this at start, so every interpreter with this folder on its path is emulated."""

import os
import traceback

try:
    from emulated_gpu import _start

    _start.start()
except Exception:
    # Python would only warn, and the program would then run without the emulated GPU.
    traceback.print_exc()
    os._exit(1)
