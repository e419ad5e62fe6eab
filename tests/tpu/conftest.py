"""The TPU's own compiler, with no TPU. Run as `unshare -n pytest -n 2 tests/tpu`, with the `tpu-test` extra."""

import os
import socket

import pytest


@pytest.fixture(scope="session", autouse=True)
def compiler(tmp_path_factory):
    """Off a TPU, libtpu would ask the cloud's metadata server where it is. So it is never loaded with a network."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("tests/tpu must run without a network: start pytest with `unshare -n`, or `unshare -rn`.", 2)
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR=str(tmp_path_factory.mktemp("libtpu")),
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
