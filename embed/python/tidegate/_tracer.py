"""The C interface's tracer."""

import os

from tidegate import _c
from tidegate._c import api


def open_tracer(trace: bool) -> _c.Handle | None:
    if not isinstance(trace, bool):
        raise TypeError(f"trace must be True or False, not {trace!r}. write_trace() takes the path")
    return _c.Handle("tracer", 0) if trace else None


class Traced:
    """The methods of what may have been made with `trace=True`."""

    def __init__(self, tracer: _c.Handle | None) -> None:
        self.tracer = tracer

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline so far, which ui.perfetto.dev opens."""
        api.tg_tracer_write_trace(self._recording(), _c.text(path))

    def write_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Writes the history of the pool's memory so far, which pytorch.org/memory_viz opens."""
        api.tg_tracer_write_snapshot(self._recording(), _c.text(path))

    def _recording(self) -> _c.Handle:
        if self.tracer is None:
            raise RuntimeError(
                "nothing was recorded. Give trace=True to offload() or install_allocator()"
            )
        return self.tracer
