"""`jaxinput launch gke`, from a clone in which nothing is installed."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1] / "jaxinput"))
    sys.exit(importlib.import_module("launchers.gke").main(sys.argv[1:], "gke.py"))
