"""Making a large array longer without ever holding it twice, which `realloc` does not promise."""

import numpy as np

SLACK = 1 / 32  # the least share by which a store grows, so that it seldom does
_CHUNK_BYTES = 1 << 22


def grown(array: np.ndarray, rows: int) -> np.ndarray:
    """A new array of so many rows, that begins with these. `array` is left empty, and nothing may have a view of it."""
    shape = array.shape[1:]
    longer = np.zeros((rows, *shape), array.dtype)  # which takes memory only as it is written
    step = max(_CHUNK_BYTES // max(array[:1].nbytes, 1), 1)
    for start in reversed(range(0, len(array), step)):
        if array[start:].reshape(-1).view(np.uint8).any():
            longer[start : len(array)] = array[start:]
        array.resize((start, *shape), refcheck=False)
    return longer
