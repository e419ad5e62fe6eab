"""Counts the photographs that a pretrained timm model puts in one class on jaxinput's batches and on timm's own."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import jaxinput


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="any dataset of photographs")
    parser.add_argument("--python", required=True, help="the interpreter of the peers' torch environment")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="its name on the Hugging Face hub")
    args = parser.parse_args()
    source, results = jaxinput.open_source(args.data), []
    command = [args.python, str(Path(__file__).parent / "peers/timm_model.py"), f"hf-hub:{args.model}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as model, tempfile.TemporaryDirectory() as folder:
        config = model.stdout.readline() or parser.exit(1, "The model did not load.\n")
        recipe = jaxinput.recipes.Classification.from_timm(json.loads(config), layout="NCHW")
        for batch in jaxinput.Loader(source, recipe, global_batch_size=16, mode="predict", num_workers=0):
            for row in np.flatnonzero(batch["valid"]):
                Path(folder, "image").write_bytes(source[int(batch["index"][row])]["image"])
                np.save(Path(folder, "ours.npy"), np.asarray(batch["images"])[row])
                print(folder, file=model.stdin, flush=True)
                results.append(json.loads(model.stdout.readline()))
    theirs, ours, levels = np.transpose(results)
    print(f"top-1 agrees on {np.sum(theirs == ours)} of {len(ours)} photographs ({np.mean(theirs == ours):.1%})")
    print(f"pixels differ by {levels.mean():.2f} grey levels on average, and by {levels.max():.2f} in the worst image")


if __name__ == "__main__":
    main()
