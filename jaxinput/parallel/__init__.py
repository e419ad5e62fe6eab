"""Thread pools, worker processes, and the one way to map a function over records with them."""

from jaxinput.parallel.mapping import parallel_map

__all__ = ["parallel_map"]
