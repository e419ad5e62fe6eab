"""Windows of random area and shape, as ImageNet's training crop has them."""

import numpy as np

from jaxinput.ops.jit import small_kernel

#: The uniform numbers that one window takes: two for its place, and two for each of ten tries.
NUM_DRAWS = 22


@small_kernel
def random_windows(
    sizes: np.ndarray, draws: np.ndarray, areas: tuple[float, float], aspects: tuple[float, float]
) -> np.ndarray:
    """int64 [N, 4] (top, left, height, width), from int64 [N, 2] `sizes` and float64 [N, NUM_DRAWS] `draws`."""
    (least, most), (narrowest, widest) = areas, aspects
    windows = np.empty((len(sizes), 4), np.int64)
    for n in range(len(sizes)):
        height, width = float(sizes[n, 0]), float(sizes[n, 1])
        for at in range(2, draws.shape[1] - 1, 2):
            area = height * width * (least + draws[n, at] * (most - least))
            aspect = narrowest * (widest / narrowest) ** draws[n, at + 1]
            rows, columns = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = draws[n, 0] * (height - rows + 1), draws[n, 1] * (width - columns + 1)
                break
        else:
            rows = min(max(np.rint(width / narrowest), 1.0), height)
            columns = min(max(np.rint(height * widest), 1.0), width)
            top, left = (height - rows) / 2, (width - columns) / 2
        windows[n, 0], windows[n, 1], windows[n, 2], windows[n, 3] = top, left, rows, columns
    return windows
