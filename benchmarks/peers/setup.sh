#!/bin/sh
# Makes the peers' virtual environments, DIR/garden and DIR/dali, and with micromamba DIR/torch. PYTHON names the
# interpreter to use.
set -eu

if [ $# -ne 1 ]; then
  echo "usage: $0 DIR" >&2
  exit 2
fi
python=${PYTHON:-python3.11}
if ! "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11) or sys.platform != "linux")'; then
  echo "$0: the pinned packages need Python 3.11 on Linux; set PYTHON to one." >&2
  exit 1
fi

for peer in garden dali; do
  "$python" -m venv "$1/$peer"
  "$1/$peer/bin/python" -m pip install --no-deps --requirement "$(dirname "$0")/requirements-$peer.txt"
done

# conda-forge has builds of PyTorch for the CPU alone. PyPI's bring several gigabytes of CUDA.
micromamba create --yes --prefix "$1/torch" --channel conda-forge python=3.11 pip 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'
"$1/torch/bin/python" -m pip install --requirement "$(dirname "$0")/requirements-torch.txt"
