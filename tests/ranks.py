"""Runs a test file as the ranks of a gloo group on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import trtcompile


def assert_ranks_pass(script, argument, count, seconds, **variables):
    """Each process gets `argument` on its command line, and its rank in RANK and LOCAL_RANK."""
    paths = Path(trtcompile.__file__).parents[1], Path(__file__).parent, os.getenv("PYTHONPATH")
    environment = os.environ | variables
    environment |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(count),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(argument)],
            env=environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        )
        for rank in range(count)
    ]
    try:
        statuses = [rank.wait(seconds) for rank in ranks]
        assert statuses == [0] * count, statuses
    finally:
        for rank in ranks:
            rank.kill()
