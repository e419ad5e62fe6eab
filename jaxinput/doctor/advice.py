"""From the hosts' findings to what is wrong, and what to change."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence

from jaxinput.doctor.examination import Host, Work

_SLOW_READ_SECONDS = 0.005
_MOST_NAMED = 4
_MOST_CHARACTERS = 200


def problems(hosts: Sequence[Host]) -> list[str]:
    """What would stop training, or make it wrong."""
    found = _grouped([(host, f"{host.failure}") for host in hosts if host.failure], len(hosts))
    works = [(host, host.work) for host in hosts if host.work]
    if differences := list(_differences([(host, work.facts) for host, work in works])):
        return [*found, *(f"{text}. Give every host the same data and settings." for text in differences)]
    fields = [key for key in (works[0][1].digests if works else ()) if len({w.digests.get(key) for _, w in works}) > 1]
    if fields:
        usual = collections.Counter(str(work.digests) for _, work in works).most_common(1)[0][0]
        odd = [host for host, work in works if str(work.digests) != usual]
        found.append(
            f"{_named(odd)}: other bytes than the rest in {', '.join(fields)}. Look for other files or versions there, "
            "and for a transform that uses anything but its example and `rng`."
        )
    return found


def advice(hosts: Sequence[Host], platform: str) -> list[str]:
    """What would make training faster or safer."""
    differences = _differences([(host, host.versions) for host in hosts])
    found = [f"{text}. Install the same versions everywhere." for text in differences]
    if platform == "cpu":
        found.append("JAX has only CPU devices. On a TPU, install 'jax[tpu]', and leave JAX_PLATFORMS unset.")
    most, share = max(host.cores for host in hosts), 1 / len(hosts)
    notes = [(host, note) for host in hosts if host.work for note in _notes(host, host.work, platform, share)]
    slow = "under half the cores of another host, and all wait for the slowest. Look for a CPU limit or JAXINPUT_CORES."
    return found + _grouped(notes + [(host, slow) for host in hosts if 2 * host.cores < most], len(hosts))


def building_rate(host: Host, work: Work) -> float:
    """Examples a second, if every core built as one thread did."""
    return host.cores / max(work.cpu_seconds, 1e-6)


def _notes(host: Host, work: Work, platform: str, share: float) -> Iterator[str]:
    if work.shared_bytes > host.shared_bytes:
        yield (
            f"/dev/shm is too small for worker processes, which need {math.ceil(work.shared_bytes / 2**30)} GiB. "
            "Enlarge it (Docker: --shm-size; Kubernetes: an emptyDir with medium Memory), or lower prefetch_bytes."
        )
    if host.memory < 2 * max(work.shared_bytes, 3 * work.batch_bytes):
        yield "the batches in flight take over half of the free memory. Use compact=True, or lower prefetch_bytes."
    needed = building_rate(host, work) * work.read_seconds
    if work.read_seconds > _SLOW_READ_SECONDS and needed > max(work.reads_in_flight, host.cores):
        mount = "" if work.remote else " A mounted bucket looks like a local disk to the loader."
        yield f"storage would keep the cores waiting.{mount} Set reads_in_flight={2 ** math.ceil(math.log2(needed))}."
    slow_transfer = work.rows < building_rate(host, work) * work.transfer_seconds
    if not work.compact and (platform == "tpu" or slow_transfer):
        cause = "the transfer is slower than building" if slow_transfer else "dense batches take a program of their own"
        yield f"{cause}. Use compact=True, with loader.finish(batch) inside the jitted step."
    if work.transposed:
        yield (
            f"the runtime transposes {', '.join(work.transposed)} on the host. Sides that are multiples of 32 avoid "
            "that, and so may another number of rows a device."
        )
    if work.rows >= 2 * share * work.batch_size:
        yield (
            f"builds {work.rows / work.batch_size / share:.0f} times its share of the rows, as other hosts hold them "
            "too. Split the batch over more of the mesh's axes, or keep the other axes within a host."
        )


def _differences(tables: Sequence[tuple[Host, Mapping[str, str]]]) -> Iterator[str]:
    for name in dict.fromkeys(name for _, table in tables for name in table):
        holders: dict[str | None, list[Host]] = collections.defaultdict(list)
        for host, table in tables:
            holders[table.get(name)].append(host)
        usual, *others = sorted(holders, key=lambda value: -len(holders[value]))
        for value in others:
            odd, common = (str(each)[:_MOST_CHARACTERS] for each in (value, usual))
            yield f"{_named(holders[value])}: {name} is {odd}, where {holders[usual][0].name} has {common}"


def _grouped(notes: Sequence[tuple[Host, str]], count: int) -> list[str]:
    """Each note once, with the hosts that it is for."""
    holders = collections.defaultdict(list)
    for host, note in notes:
        holders[note].append(host)
    return [f"{'every host' if len(hosts) == count > 1 else _named(hosts)}: {note}" for note, hosts in holders.items()]


def _named(hosts: Sequence[Host]) -> str:
    more = f" and {len(hosts) - _MOST_NAMED} more" * (len(hosts) > _MOST_NAMED)
    return ", ".join(host.name for host in hosts[:_MOST_NAMED]) + more
