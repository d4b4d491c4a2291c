"""The tree behind prioritised replay (Schaul 2016)."""

import numpy as np

from engine.data.jit import kernel

_SUM, _MIN, _MAX = range(3)


class PriorityTree:
    """Holds priority ** alpha for each slot. Each node keeps the sum, least and greatest of the filled slots below."""

    ROW_BYTES = 48  # at least

    def __init__(self, slots: int, alpha: float) -> None:
        self.alpha = alpha
        self._leaves = 1 << (slots - 1).bit_length()
        self._nodes = np.zeros((2 * self._leaves, 3))
        self._nodes[:, _MIN] = np.inf

    @property
    def masses(self) -> np.ndarray:
        """Each slot's priority ** alpha, or 0. The rest of the tree follows from these."""
        return self._nodes[self._leaves :, _SUM]

    def restore(self, masses: np.ndarray) -> None:
        filled = np.flatnonzero(masses[: self._leaves])
        _set(self._nodes, filled + self._leaves, masses[filled])

    def set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        _set(self._nodes, slots + self._leaves, np.asarray(priorities, np.float64) ** self.alpha)

    def set_to_top(self, slots: np.ndarray) -> None:
        _set(self._nodes, slots + self._leaves, np.full(len(slots), self._nodes[1, _MAX] or 1.0))

    def clear(self, slots: np.ndarray) -> None:
        """Never draw these."""
        _set(self._nodes, slots + self._leaves, np.zeros(len(slots)))

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The slot at each fraction of the total mass. Never an empty one, even at 1."""
        return _descend(self._nodes, fractions * self._nodes[1, _SUM]) - self._leaves

    def weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        """(N * P) ** -beta, over the largest such weight in the buffer."""
        return ((self._nodes[1, _MIN] / self._nodes[slots + self._leaves, _SUM]) ** beta).astype(np.float32)


@kernel
def _set(nodes: np.ndarray, leaves: np.ndarray, masses: np.ndarray) -> None:
    for index in range(len(leaves)):
        node = leaves[index]
        nodes[node, :] = masses[index]
        if masses[index] == 0:
            nodes[node, _MIN] = np.inf
        while node > 1:
            node //= 2
            left, right = 2 * node, 2 * node + 1
            nodes[node, _SUM] = nodes[left, _SUM] + nodes[right, _SUM]
            nodes[node, _MIN] = min(nodes[left, _MIN], nodes[right, _MIN])
            nodes[node, _MAX] = max(nodes[left, _MAX], nodes[right, _MAX])


@kernel
def _descend(nodes: np.ndarray, masses: np.ndarray) -> np.ndarray:
    found = np.empty(len(masses), np.int64)
    for index in range(len(masses)):
        node, mass = 1, masses[index]
        while 2 * node < len(nodes):
            node *= 2
            # Rounding can leave the mass past the end of the filled slots.
            if mass >= nodes[node, _SUM] and nodes[node + 1, _SUM] > 0:
                mass -= nodes[node, _SUM]
                node += 1
        found[index] = node
    return found
