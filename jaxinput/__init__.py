"""A fast, reproducible input pipeline for vision training on JAX.

The public names are listed in `__init__.pyi`. Each is imported on first use, so a worker process or a
command pays only for what it touches.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
