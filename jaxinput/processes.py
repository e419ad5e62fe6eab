"""Starts worker processes.

They are plain subprocesses, since those of `multiprocessing` import the user's script, outlive a killed parent and
leave named semaphores behind.
"""

import os
import subprocess
import sys
from collections.abc import Sequence

#: What a worker is expected to take, for deciding how many fit.
WORKER_BYTES = 400 << 20

# Grain imports Orbax if it can, which a worker would pay for in time and memory, and never use.
_PROGRAM = """
import importlib, sys
sys.modules["orbax"] = None
module = importlib.import_module(sys.argv[1])
del sys.modules["orbax"]
module.main(*map(int, sys.argv[2:]))
"""
# Workers compute with no JAX backend, and leave no cores for the threads of numerical libraries.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def start_worker(module: str, arguments: Sequence[int], descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
    """Runs the module's `main(*arguments)`, with this process's import path and these open descriptors."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, module, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C and a preemption notice are for the parent to act on.
    )
