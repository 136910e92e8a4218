"""Lets a program write over a checkpoint that its weights are still read from.

A home keeps its file open, so it outlasts the file's name, but not a change to the file itself.
torch.save() makes such a change: it truncates the file before it reads the tensors. So just before
this process opens a checkpoint to write, the name is given to a copy. The writer gets the copy, and
the homes keep the original.

An empty file would be cheaper than a copy, but would lose data if the open then failed, did not
truncate, or resolved a relative path against another folder.

Where descriptors are scarce, some homes go by the file's name. They are told to open the file just
before this process writes to it, or takes its name away.
"""

import contextlib
import errno
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from tidegate._c import api
from tidegate._errors import Error
from tidegate.torch._frames import never_compiled
from tidegate.torch._imports import when_imported

#: The device and inode of each file that weights have been mapped from.
_checkpoints: set[tuple[int, int]] = set()


def protect(device: int, inode: int) -> None:
    """This process's writes to that file's name will go to a copy, while the file is in use."""
    _watch_writers()
    _checkpoints.add((device, inode))


def _is_in_use(path: bytes, status: os.stat_result) -> bool:
    """Whether this process has the file open or mapped."""
    for descriptor in os.listdir("/proc/self/fd"):
        # The listing's own descriptor is closed by now.
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(int(descriptor)), status):
                return True
    with open("/proc/self/maps", "rb") as maps:
        mappings = [line.rstrip(b"\n").split(maxsplit=5) for line in maps]
    # The file may be mapped under another of its names. On Btrfs and overlays the device here is
    # not the one that stat() gives, nor always the inode. A wrong match costs only a copy.
    return any(int(fields[4]) == status.st_ino or fields[5:] == [path] for fields in mappings)


def _replace_with_copy(path: bytes, status: os.stat_result) -> None:
    descriptor, copy = tempfile.mkstemp(prefix=b".tidegate-", dir=os.path.dirname(path))
    try:
        # The copy may have been given the inode of a checkpoint that is gone.
        _checkpoints.discard((status.st_dev, os.fstat(descriptor).st_ino))
        shutil.copyfile(path, copy)
        with contextlib.suppress(PermissionError):
            os.fchown(descriptor, status.st_uid, status.st_gid)
        shutil.copystat(path, copy)
        os.replace(copy, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(copy)
        raise
    finally:
        os.close(descriptor)


def _keep_open(name: Any, folder: int = -1) -> os.stat_result | None:
    """Returns None unless the name, in the folder with that descriptor, is a checkpoint's."""
    try:
        path = os.fsencode(name)
        if folder >= 0:
            path = os.path.join(b"/proc/self/fd/%d" % folder, path)
        status = os.stat(path)
    except (OSError, TypeError, ValueError):
        return None
    if (status.st_dev, status.st_ino) not in _checkpoints:
        return None
    try:
        api.tg_file_keep_open(path)
    except Error as error:
        raise OSError(
            errno.EMFILE,
            f"a model's weights are still read from {error}. The file is unchanged. Save under "
            "another name, or raise `ulimit -n`",
        ) from None
    return status


def _before_writing(name: Any) -> None:
    status = _keep_open(name)
    if status is None or not os.access(name, os.W_OK):
        return
    path = os.fsencode(os.path.realpath(name))
    if not _is_in_use(path, status):
        _checkpoints.discard((status.st_dev, status.st_ino))
        return
    try:
        _replace_with_copy(path, status)
    except OSError as error:
        raise OSError(
            error.errno,
            f"a model's weights are still read from {os.fsdecode(name)}, so it is written by way "
            f"of a copy in its folder, which failed: {error.strerror}. The file is unchanged. "
            "Save under another name",
        ) from None


@never_compiled
def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Python raises these events for all its ways to open, truncate, delete or rename a file."""
    if event == "open":
        path, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and not flags & os.O_EXCL:
            _before_writing(path)
    elif event == "os.truncate":
        _before_writing(arguments[0])
    elif event == "os.remove":
        _keep_open(*arguments)
    elif event == "os.rename":
        source, target, source_folder, target_folder = arguments
        _keep_open(source, source_folder)
        _keep_open(target, target_folder)


def _announcing(write: Callable[..., Any], before: Callable[[Any], object]) -> Callable[..., Any]:
    """For native code that opens the file that its second argument names."""

    @never_compiled
    @functools.wraps(write)
    def announced(*args: Any, **kwargs: Any) -> Any:
        before(args[1] if len(args) > 1 else None)
        return write(*args, **kwargs)

    return announced


def _watch_safetensors(module: Any) -> None:
    """From 0.8 on, it renames a new file over the old one by itself."""
    version = sys.modules["safetensors"].__version__.split(".")
    in_place = (int(version[0]), int(version[1])) < (0, 8)
    before = _before_writing if in_place else _keep_open
    module.serialize_file = _announcing(module.serialize_file, before)


@functools.cache
def _watch_writers() -> None:
    """For the rest of the process."""
    sys.addaudithook(_on_audit_event)
    writer: Any = torch._C.PyTorchFileWriter
    writer.__init__ = _announcing(writer.__init__, _before_writing)
    for name in "safetensors.torch", "safetensors.numpy":
        when_imported(name, _watch_safetensors)
