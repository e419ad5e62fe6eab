"""What each host runs in `test_hosts.py`. It writes digests of global batches, and the records that it read."""

import hashlib
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinput

RECIPE = jaxinput.recipes.EfficientDet(image_size=64, max_level=4)


class Watched:
    """Notes what is read, and makes every hundredth record junk if asked to."""

    def __init__(self, source, corrupt=False):
        self.source, self.corrupt, self.reads, self.id_at = source, corrupt, set(), source.id_at

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        self.reads.add(index)
        return self.source[index] | ({"image": b"junk"} if self.corrupt and index % 100 == 7 else {})


def shardings():
    devices = np.array(jax.devices())
    grid, irregular = Mesh(devices.reshape(2, 4), ("a", "b")), devices[[0, 1, 2, 4, 3, 6, 5, 7]].reshape(4, 2)
    return {
        "model axis across hosts": NamedSharding(grid, P("a")),
        "data axis inside a host": NamedSharding(Mesh(devices.reshape(4, 2), ("a", "b")), P("b")),
        "replicated": NamedSharding(grid, P()),
        "swapped axes": NamedSharding(grid, P(("b", "a"))),
        "spatial": NamedSharding(grid, P("a", "b")),
        "irregular": NamedSharding(Mesh(irregular, ("a", "b")), P("a")),
        "explicit": NamedSharding(jax.make_mesh((8,), ("a",)), P("a")),
    }


def gathered(batch):
    whole = NamedSharding(batch["valid"].sharding.mesh, P())
    return {
        key: np.asarray(value.addressable_data(0)) for key, value in jax.jit(same, out_shardings=whole)(batch).items()
    }


def same(batch):
    return batch


def digest(batch):
    return hashlib.sha256(b"".join(value.tobytes() for _, value in sorted(gathered(batch).items()))).hexdigest()


def run(data, workers, state):
    source = jaxinput.open_source(data)

    def loader(source=source, recipe=RECIPE, **options):
        return jaxinput.Loader(source, recipe, **{"global_batch_size": 8, "num_workers": 0, **options})

    results = {}
    with iter(loader(num_workers=workers)) as iterator:
        results["train"] = [digest(next(iterator)) for _ in range(3)]
        results["state"] = iterator.get_state()
        iterator.set_state(state or results["state"])
        results["resumed"] = [digest(next(iterator)) for _ in range(2)]
    results["shardings"] = {name: digest(loader(sharding=each).batch_at(1)) for name, each in shardings().items()}
    results["eval"] = [gathered(batch)["index"].tolist() for batch in loader(mode="eval", global_batch_size=64)]
    for mode in ("train", "eval"):
        skipping = loader(Watched(source, corrupt=True), mode=mode, on_error="skip", num_epochs=1, global_batch_size=64)
        results[f"skipping {mode}"] = [digest(batch) for batch in skipping]
    any_size = jaxinput.recipes.Classification(image_size=None, layout="HWCN").insert(labelled, before="decode")
    results["buckets"] = [digest(batch) for batch in loader(Watched(source), any_size, max_steps=3, locality=4)]
    compact = loader(compact=True)
    results["compact"] = digest(compact.finish(compact.batch_at(2)))

    watched = Watched(source)
    shards = [shard for batch in loader(watched, max_steps=4) for shard in batch["index"].addressable_shards]
    own = {"read": sorted(watched.reads), "held": sorted(int(shard.data[0]) for shard in shards)}
    try:
        next(iter(loader(seed=int(jax.process_index() == 1))))
    except jaxinput.ConfigError as error:
        own["complaint"] = str(error)
    return results, own


def labelled(example):
    return {**example, "label": len(example["boxes"])}


if __name__ == "__main__":
    data, out, workers, state = sys.argv[1:]
    jax.distributed.initialize(
        num_processes=int(os.environ["JAXINPUT_NUM_PROCESSES"]),
        process_id=int(os.environ["JAXINPUT_PROCESS_ID"]),
        cluster_detection_method="deactivate",
    )
    Path(out, f"{jax.process_index()}.json").write_text(json.dumps(run(data, int(workers), json.loads(state))))
