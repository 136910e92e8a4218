"""Runs a test file's cases in one pair of processes on gloo, since starting a rank is slow."""

import contextlib
import datetime
import os
import subprocess
import sys

import torch.distributed as dist

RANKS = 2


def run_ranks(file, directory):
    """Each process gets its rank and the directory as arguments. Returns the directory."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, file, str(rank), directory], env=environment)
        for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return directory


@contextlib.contextmanager
def process_group(rank, directory):
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(directory / "store"), RANKS),
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(minutes=2),
    )
    yield
    dist.destroy_process_group()
