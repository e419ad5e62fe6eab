"""Images a second on 1, 2, 4, ... cores, through to ready arrays on JAX's default devices, beside the decode floor.

    python benchmarks/scaling.py instances.json

The whole process is confined to the cores, JAX's own threads included. It needs Linux and an idle machine. After each
timing it takes further batches, and at the end compares them with `batch_at`. The status is 1 if any differs.
"""

import argparse
import contextlib
import functools
import hashlib
import logging
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from cases import as_class_folders

import jaxinput
from jaxinput.measuring import rates

COMPARED_BATCHES = 2


def confine(cores: Sequence[int]) -> None:
    """Later threads and workers inherit it."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def digest(batch: Mapping[str, Any]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(np.asarray(batch[key])).digest() for key in sorted(batch))).digest()


def make_loaders(source: jaxinput.Source, batch_size: int, scratch: Path) -> dict[str, jaxinput.Loader]:
    load = functools.partial(jaxinput.load, global_batch_size=batch_size)
    loaders = {
        "D0 dense": load("efficientdet_d0", data=source),
        "D0 compact": load("efficientdet_d0", data=source, compact=True),
        "D0 compact, cached": load("efficientdet_d0", data=source, compact=True, cache="decoded"),
        "Classification": load("classification_imagenet", data=as_class_folders(source, scratch)),
    }
    for loader in loaders.values():  # Compiles, and fills the cache.
        for step in range(len(source) // batch_size + 1 if loader.options.cache else 1):
            loader.batch_at(step)
    return loaders


def main() -> None:
    allowed = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a dataset of JPEGs with boxes")
    parser.add_argument("--cores", type=int, nargs="+", default=[2**n for n in range(len(allowed).bit_length())])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of each timing")
    parser.add_argument("--rounds", type=int, default=3, help="how many timings to take the median of")
    args = parser.parse_args()
    if not all(0 < count <= len(allowed) for count in args.cores):
        parser.error(f"--cores must be from 1 to {len(allowed)}")
    logging.disable(logging.WARNING)

    def timed(rate: Any) -> str:
        found = [rate(args.seconds) for _ in range(args.rounds)]
        return f"{statistics.median(found):,.0f} ({min(found):,.0f} to {max(found):,.0f})"

    source, taken = jaxinput.open_source(args.data), []
    with tempfile.TemporaryDirectory() as scratch:
        loaders = make_loaders(source, args.batch_size, Path(scratch))
        print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}, {len(source)} images")
        print(f"| Cores | Floor | {' | '.join(loaders)} |", flush=True)
        for count in args.cores:
            confine(allowed[:count])
            cells = [str(count), timed(functools.partial(rates.floor_rate, source))]
            for name, loader in loaders.items():
                with iter(loader) as batches:
                    cells.append(timed(functools.partial(rates.loader_rate, batches)))
                    taken += [(name, count, batches.step, next(batches)) for _ in range(COMPARED_BATCHES)]
            print(f"| {' | '.join(cells)} |", flush=True)
        confine(allowed)
        wrong = [
            f"{name} on {count} cores, step {step}"
            for name, count, step, batch in taken
            if digest(batch) != digest(loaders[name].batch_at(step))
        ]
    print(f"{len(taken) - len(wrong)} of {len(taken)} batches equal those of batch_at.", *wrong, sep="\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
