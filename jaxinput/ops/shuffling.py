"""Stateless permutations, schedules and draws. Saved iterators depend on every bit of these: the tests pin them."""

import numpy as np

from jaxinput.ops.jit import small_kernel

_BLOCKS_PER_PART = 4
_ROUNDS = 12
_Wide = tuple[np.uint64, np.uint64]  # The high and the low half of 128 bits.


@small_kernel
def mix(key: np.uint64, value: int) -> np.uint64:
    """A new key from a key and a number, by SplitMix64's finaliser."""
    z = np.uint64(key) + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@small_kernel
def permute(index: int, size: int, key: np.uint64) -> int:
    """Where the permutation of range(size) chosen by `key` sends `index`.

    A Feistel network over the next power of four, applied until the result is in range. Its halves are added to,
    not XORed, because XOR gives only even permutations.
    """
    bits = 1
    while 1 << (2 * bits) < size:
        bits += 1
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            left, right = right, (left + int(np.int64(mix(key, right * _ROUNDS + turn) >> np.uint64(32)))) & mask
        index = left << bits | right
        if index < size:
            return index


@small_kernel
def others_in_group(index: int, size: int, key: np.uint64) -> np.ndarray:
    """The other numbers with the same `index // size`, in the order that `key` chooses."""
    others = np.empty(size - 1, np.int64)
    for n in range(size - 1):
        other = index // size * size + permute(n, size - 1, key)
        others[n] = other + (other >= index)
    return others


@small_kernel
def schedule(turn: int, bounds: np.ndarray, part: int, num_parts: int) -> tuple[int, int]:
    """Which list takes `turn`, and how many turns that list has had before.

    List k has the weight `bounds[k + 1] - bounds[k]`, and gets exactly that many of every `bounds[-1]` turns,
    evenly spread: the lists are halved repeatedly, and each half takes its share as a line is drawn on a grid.
    The parts' schedules are out of phase, so that at any one turn they do not all take the same list.
    """
    low, high = 0, len(bounds) - 1
    while high - low > 1:
        middle = (low + high) // 2
        share, total = bounds[middle] - bounds[low], bounds[high] - bounds[low]
        rounds, rest = divmod(turn, total)
        progress = rest * share + total * part // num_parts
        before = rounds * share + progress // total
        if (progress + share) // total > progress // total:
            turn, high = before, middle
        else:
            turn, low = turn - before, middle
    return low, turn


@small_kernel
def draw(turn: int, part: int, num_parts: int, size: int, key: np.uint64) -> int:
    """The place in a list of `size` that `part` draws at its `turn`.

    The parts take the list's positions in rotation, and every `size` positions are a permutation of the list. A
    part keeps a fixed share, made of a few shuffled blocks; the remainder goes to other parts each epoch.
    """
    epoch, offset = divmod(turn * num_parts + part, size)
    count, lane = divmod(offset, num_parts)
    share, remainder = divmod(size, num_parts)
    place = permute(count, share + (lane < remainder), mix(mix(key, epoch + 1), part))
    if num_parts == 1:
        return place
    place = part * share + place if place < share else num_parts * share + lane
    block_size = max(share // _BLOCKS_PER_PART, 1)
    block, within = divmod(place, block_size)
    if block < size // block_size:
        block = permute(block, size // block_size, mix(key, 0))
    return block * block_size + within


@small_kernel
def draw_all(
    turns: np.ndarray,
    parts: np.ndarray,
    num_parts: int,
    bounds: np.ndarray,
    starts: np.ndarray,
    key: np.uint64,
) -> np.ndarray:
    """`schedule`, then `draw`, for each turn. List k holds the places from `starts[k]` up to `starts[k + 1]`."""
    places = np.empty(len(turns), np.int64)
    for n in range(len(turns)):
        k, turn = schedule(turns[n], bounds, parts[n], num_parts)
        places[n] = starts[k] + draw(turn, parts[n], num_parts, starts[k + 1] - starts[k], mix(key, k))
    return places


@small_kernel
def pcg_uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """For each four uint64 words of `seeds`, the first `count` numbers of NumPy's `Generator(PCG64).random`."""
    u64, numbers = np.uint64, np.empty((len(seeds), count))
    for n in range(len(seeds)):
        step = seeds[n, 2] << u64(1) | seeds[n, 3] >> u64(63), seeds[n, 3] << u64(1) | u64(1)
        state = _pcg_next(_sum((seeds[n, 0], seeds[n, 1]), step), step)
        for k in range(count):
            state = _pcg_next(state, step)
            bits, turn = state[0] ^ state[1], state[0] >> u64(58)
            numbers[n, k] = ((bits >> turn | bits << (u64(64) - turn & u64(63))) >> u64(11)) * 2.0**-53
    return numbers


@small_kernel
def _pcg_next(state: _Wide, step: _Wide) -> _Wide:
    u64, (high, low) = np.uint64, state
    upper, lower, half, mask = u64(0x2360ED051FC65DA4), u64(0x4385DF649FCCF645), u64(32), u64(0xFFFFFFFF)
    middle = (low >> half) * (lower & mask) + ((low & mask) * (lower & mask) >> half)
    other = (low & mask) * (lower >> half) + (middle & mask)
    carried = (low >> half) * (lower >> half) + (middle >> half) + (other >> half)
    return _sum((high * lower + low * upper + carried, low * lower), step)


@small_kernel
def _sum(a: _Wide, b: _Wide) -> _Wide:
    low = a[1] + b[1]
    return a[0] + b[0] + np.uint64(low < b[1]), low
