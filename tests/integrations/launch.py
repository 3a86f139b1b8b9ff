"""Starting the processes of a test that needs several."""

import os
import subprocess
import sys
from pathlib import Path

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def run_ranks(module, count, *arguments, **variables):
    """Each process gets its rank, then the arguments."""
    commands = [[sys.executable, "-m", module, *map(str, (rank, *arguments))] for rank in range(count)]
    root, environment = Path(__file__).parents[2], os.environ | LOOPBACK | variables
    ranks = [subprocess.Popen(command, cwd=root, env=environment) for command in commands]
    try:
        assert [rank.wait(900) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
