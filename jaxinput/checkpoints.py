"""Orbax checkpoints that hold a model and its iterator together, and restore on any number of hosts.

The iterator's state is one JSON file for all hosts.
"""

import collections
import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxinput.counters import logger
from jaxinput.errors import ConfigError, DataError, StorageError
from jaxinput.loading.iterator import LoaderIterator
from jaxinput.settings import Count, convert

try:
    import orbax.checkpoint as ocp
except ModuleNotFoundError as error:
    error.add_note("jaxinput.checkpoints needs Orbax: pip install orbax-checkpoint")
    raise

__all__ = ["Checkpoints", "Preempted"]

_VERSION = 1
_MOST_SHOWN = 6
#: How TensorStore and gcsfs say that they could not reach a file.
_STORAGE_FAILURE = re.compile(
    r"PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|RESOURCE_EXHAUSTED|, (401|429|50[0-4])$"
)


class Preempted(SystemExit):
    """The job was told to end, and its checkpoint is complete. Uncaught, it exits quietly with status 143."""


class Checkpoints:
    """A folder of checkpoints, each named by its iterator's step. Every host makes the same calls.

    Use it in a `with` block, which takes SIGTERM as notice of preemption and waits for the last save at its end.

    Args:
        folder: A path or `gs://` URL that all hosts share.
        every: Steps between saves.
        keep: How many of the latest checkpoints stay.
    """

    def __init__(self, folder: str | os.PathLike[str], *, every: int = 1000, keep: int = 3) -> None:
        self._every = convert(every, Count, "every")
        folder = os.fspath(folder)
        self._folder = folder.rstrip("/") if "://" in folder else os.path.abspath(os.path.expanduser(folder))
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(convert(keep, Count, "keep")),
            lightweight_initialize=True,
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)
        self._latest: int | None = self._manager.latest_step()
        self._behind = self._latest is not None  # The folder holds a run that this one has not taken up.
        self._notice = False
        self._told_by_jax = jax.config.values["jax_enable_preemption_service"]
        self._exits = contextlib.ExitStack()

    def restore(self, state: Any, iterator: LoaderIterator, *, strict: bool = True) -> Any:
        """Moves `iterator` to the latest checkpoint and returns the state saved there; with none, returns `state`.

        Args:
            state: A pytree of arrays or `jax.ShapeDtypeStruct`s, which gives the shapes, dtypes and shardings.
            iterator: It is left alone if the checkpoint is refused.
            strict: Refuse a checkpoint that was made with other data or settings.
        """
        _check_iterator(iterator)
        if self._latest is None:
            return state
        self._manager.wait_until_finished()
        step, where, before = self._latest, f"{self._folder}/{self._latest}", iterator.get_state()
        with _reading(where):
            facts = self._manager.restore(step, args=ocp.args.Composite(jaxinput=ocp.args.JsonRestore())).jaxinput
            version = facts["version"]
        if version != _VERSION:
            raise ConfigError(f"{where} has format version {version!r}, not {_VERSION}. Upgrade jaxinput.")
        with _reading(where):
            position, forms, checksums = facts["iterator"], dict(facts["forms"]), dict(facts["checksums"])
            if position["step"] != step:
                raise ValueError(f"its iterator is at step {position['step']!r}")
        try:
            iterator.set_state(position, strict=strict)
            _check_forms(forms, _forms(state))
            wanted = jax.tree.map_with_path(_on_devices, state)
            with _unconstrained():
                with _reading(where):
                    args = ocp.args.Composite(state=ocp.args.StandardRestore(wanted))
                    restored = self._manager.restore(step, args=args).state
                if changed := [name for name, value in _checksums(restored).items() if checksums.get(name) != value]:
                    raise _damaged(where, f"the checksum differs for {_listed(changed)}")
                restored = jax.tree.map(_committed_like, state, restored)
        except Exception as error:
            iterator.set_state(before)
            if isinstance(error, ConfigError):
                raise ConfigError(f"{where}: {error} To start afresh, use another folder.") from None
            raise
        self._behind = False
        return restored

    def save(self, state: Any, iterator: LoaderIterator, *, force: bool = False) -> bool:
        """Call it after every step. It saves in the background when that is due, and returns whether it was.

        After a notice of preemption it saves at a step that the hosts agree on, waits, and raises `Preempted`.
        """
        _check_iterator(iterator)
        step = iterator.step
        if self._behind or step < (self._latest or 0):
            raise ConfigError(
                f"{self._folder} has a checkpoint of step {self._latest}, and this run, at step {step}, does not "
                "continue it. Call restore first, or use another folder."
            )
        preempted = self._notice or (self._told_by_jax and self._manager.reached_preemption(step))
        due = (force or preempted or step % self._every == 0) and step != self._latest
        if due:
            facts = {"version": _VERSION, "iterator": iterator.get_state(), "forms": _forms(state)}
            with _unconstrained():
                facts["checksums"] = _checksums(state)
                args = ocp.args.Composite(state=ocp.args.StandardSave(state), jaxinput=ocp.args.JsonSave(facts))
                self._manager.save(step, args=args, force=True)
            self._latest = step
        if preempted:
            self._manager.wait_until_finished()
            self._notice = False
            logger.warning("Preempted. Step %d is saved in %s.", step, self._folder)
            raise Preempted(128 + signal.SIGTERM)
        return due

    def __enter__(self) -> Self:
        # In a cluster JAX takes the signal, on any host, and chooses the step for all.
        if jax.distributed.is_initialized() and (self._told_by_jax or jax.process_count() > 1):
            obstacle = None if self._told_by_jax else "jax_enable_preemption_service is off"
        elif threading.current_thread() is threading.main_thread():
            previous, obstacle = signal.signal(signal.SIGTERM, self._take_notice), None
            self._exits.callback(signal.signal, signal.SIGTERM, previous)
        else:
            obstacle = "only the main thread can take signals"
        if obstacle:
            logger.warning("No checkpoint will be saved on SIGTERM, since %s. Only `every` applies.", obstacle)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exits:
            self._manager.close()
        if self._notice:  # It came after the last step, and is still owed to the program.
            signal.raise_signal(signal.SIGTERM)

    def _take_notice(self, *_: object) -> None:
        self._notice = True


def _check_iterator(iterator: Any) -> None:
    if isinstance(iterator, grain.IterDataset | grain.DatasetIterator) and not hasattr(iterator, "step"):
        raise ConfigError(
            f"Checkpoints takes iter(loader), not a {type(iterator).__name__}. Map the batches in your loop, or save a "
            "wrapped iterator's get_state() with ocp.args.JsonSave."
        )


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many types, plain Exception among them.
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        causes = list(_causes(error))
        if any(isinstance(each, MemoryError | jax.errors.JaxRuntimeError) for each in causes):
            raise
        if any(_is_storage_failure(each) for each in causes):
            raise StorageError(f"Cannot read {where} ({cause}). Check the permissions and the connection.") from error
        if any(re.search(r"(?i)topology mismatch|sharding passed", str(each)) for each in causes):
            raise ConfigError(f"It was saved on other devices ({cause}). Give `state` shardings.") from error
        raise _damaged(where, cause) from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_storage_failure(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
    return _STORAGE_FAILURE.search(str(error)) is not None


def _damaged(where: str, cause: str) -> DataError:
    advice = "Move this folder away to resume from the checkpoint before it."
    return DataError(f"The checkpoint is damaged ({cause}). {advice}", where)


@contextlib.contextmanager
def _unconstrained() -> Iterator[None]:
    """Lifts the mesh that the program has set, which need not be every array's, and its guard: Orbax transfers."""
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        yield


def _on_devices(path: Any, leaf: Any) -> Any:
    """Under `jax.set_mesh`, `jax.eval_shape` gives shardings that name the mesh's axes but not its devices."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    name, sharding, mesh = (
        jax.tree_util.keystr(path, simple=True, separator="/"),
        leaf.sharding,
        jax.sharding.get_mesh(),
    )
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        if not sharding.mesh.empty and mesh.shape != sharding.mesh.shape:
            raise ConfigError(f"The sharding of {name} has no devices. Call restore under `jax.set_mesh`.")
        sharding = None if mesh.empty else sharding.update(mesh=mesh)
    try:
        if sharding is not None:
            sharding.shard_shape(leaf.shape)
    except Exception as error:  # Its type differs among JAX's versions.
        raise ConfigError(f"{name} {leaf.shape} does not fit its sharding: {error}.") from None
    return leaf if sharding is leaf.sharding else jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def _committed_like(given: Any, restored: Any) -> Any:
    """Orbax ties every array to its devices. One that was free to follow a sharded batch must stay free."""
    if not isinstance(given, jax.Array) or given.committed or not given.is_fully_addressable:
        return restored
    if jnp.issubdtype(given.dtype, jax.dtypes.prng_key):
        data = jnp.asarray(jax.device_get(jax.random.key_data(restored)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(given))
    return jnp.asarray(jax.device_get(restored))


def _leaves(state: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _forms(state: Any) -> dict[str, str]:
    """Each array's dtype and shape. Orbax would convert to another dtype without a word."""
    return {
        name: f"{jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)}{list(leaf.shape)}"
        for name, leaf in _leaves(state).items()
    }


def _check_forms(saved: Mapping[str, str], given: Mapping[str, str]) -> None:
    differences = [
        f"{name} was {saved.get(name, 'absent')} and is now {given.get(name, 'absent')}"
        for name in {**saved, **given}
        if saved.get(name) != given.get(name)
    ]
    if differences:
        raise ConfigError(f"The checkpoint is of another model: {_listed(differences)}.")


def _listed(items: list[str]) -> str:
    return "; ".join(items[:_MOST_SHOWN]) + f"; and {len(items) - _MOST_SHOWN} more" * (len(items) > _MOST_SHOWN)


def _checksums(state: Any) -> dict[str, int]:
    """A number for each array that no sharding changes. Orbax itself reads most flipped bits as other weights."""
    groups: dict[Any, dict[str, Any]] = collections.defaultdict(dict)  # One computation takes one set of devices.
    for name, leaf in _leaves(state).items():
        sharding = getattr(leaf, "sharding", None)
        groups[getattr(sharding, "mesh", sharding)][name] = leaf
    sums = jax.device_get([_sums_of_bits(group) for group in groups.values()])
    return {name: int(value) for group in sums for name, value in group.items()}


@jax.jit
def _sums_of_bits(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return jax.tree.map(_sum_of_bits, arrays)


def _sum_of_bits(array: jax.Array) -> jax.Array:
    if jax.typeof(array).memory_space != jax.memory.Space.Device:  # Offloaded.
        array = jax.device_put(array, jax.memory.Space.Device)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if jnp.iscomplexobj(array):
        return _sum_of_bits(array.real) + _sum_of_bits(array.imag)
    if array.dtype.itemsize == 8:
        array = jax.lax.bitcast_convert_type(array, np.uint32)
    elif jnp.issubdtype(array.dtype, jnp.floating):
        array = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{jnp.finfo(array.dtype).bits}"))
    return array.astype(np.uint32).sum(dtype=np.uint32)
