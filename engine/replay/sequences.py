"""How replay cuts its episodes into overlapping sequences (Kapturowski 2019). A sequence is named by its start."""

from dataclasses import dataclass

import numpy as np

from engine.replay.rings import Rings


@dataclass(frozen=True)
class Sequences:
    """One starts at every `stride`th row of an episode, from its first, and trains on up to `length` rows.

    Its window has `burn_in` rows before the start, and `lookahead` more at the end.
    """

    length: int
    stride: int
    burn_in: int = 0
    lookahead: int = 0

    def are_starts(self, rings: Rings, slots: np.ndarray) -> np.ndarray:
        return rings.episode_step(slots) % self.stride == 0

    def covering(self, rings: Rings, slots: np.ndarray) -> np.ndarray:
        """The stored starts of the sequences that train on any of these rows."""
        back = (rings.episode_step(slots) % self.stride)[:, None] + np.arange(0, self.length, self.stride)
        row, which = np.nonzero((back < self.length) & (back <= rings.episode_span(slots)[0][:, None]))
        return np.unique(rings.shift(slots[row], -back[row, which]))

    def windows(self, rings: Rings, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Slots and their validity, with each start at index `burn_in`.

        Where the episode has too few stored rows for the burn-in, the earliest repeats in front, as padding.
        """
        slots, valid = rings.windows(starts, self.length + self.lookahead)
        back, stored = np.arange(self.burn_in, 0, -1), rings.episode_span(starts)[0][:, None]
        earlier = rings.shift(starts[:, None], -np.minimum(back, stored))
        return np.hstack([earlier, slots]), np.hstack([back <= stored, valid])
