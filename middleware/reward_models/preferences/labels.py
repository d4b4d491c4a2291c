"""The pairs that a teacher was asked about and its answers, in memory and in a run's folder."""

import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space

from engine.checkpoint.single_file import read_file, write_file
from engine.data.batch import to_arrays
from engine.data.columns import Columns
from engine.envs.spaces import is_saved_space, space_from_state, space_to_state
from engine.errors import ConfigError, TreadleError
from engine.files import sync_folder, write_whole
from middleware.reward_models.preferences.segments import Segment, fingerprint
from middleware.reward_models.preferences.teachers import ANSWERS, PREFERENCES

FOLDER, SIDES = "labels", ("left", "right")
_KIND, _VERSION = "pair of segments", 1

Pair = tuple[Columns, Columns]


class Comparison(NamedTuple):
    number: int
    pair: Pair
    preference: float  # for the right segment


class Labels:
    """Each change is on disk, if there is a `folder`, before it is seen here. Any thread may answer or undo."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.folder: Path | None = None
        self.pairs: dict[int, Pair] = {}
        self.answers: dict[int, str] = {}  # in the order given. It is replaced and never changed, so reading is safe
        self._spaces = {"observation_space": observation_space, "action_space": action_space}
        self._changed = threading.Condition()

    def add(self, left: Segment, right: Segment) -> int:
        """Returns the pair's number."""
        number = max(self.pairs, default=0) + 1
        self._store(number, left, right)
        with self._changed:
            self.pairs[number] = left.rows, right.rows
        return number

    def fingerprints(self) -> set[frozenset[bytes]]:
        return {frozenset(map(fingerprint, pair)) for pair in self.pairs.values()}

    def comparisons(self, answers: Mapping[int, str]) -> list[Comparison]:
        """Those of these answers that are not skips, in order."""
        given = sorted(answers.items())
        return [Comparison(at, self.pairs[at], PREFERENCES[answer]) for at, answer in given if answer != "skip"]

    @property
    def last_answered(self) -> int | None:
        return next(reversed(self.answers), None)

    def unanswered(self) -> list[int]:
        with self._changed:
            return sorted(self.pairs.keys() - self.answers.keys())

    def answer(self, number: int, answer: str) -> bool:
        """False, and nothing changes, unless that pair is waiting for an answer."""
        with self._changed:
            if number not in self.pairs or number in self.answers:
                return False
            self._store_answer(number, answer)
            self.answers = {**self.answers, number: answer}
            self._changed.notify_all()
        return True

    def undo(self, number: int) -> bool:
        """False, and nothing changes, unless that pair had the latest answer."""
        with self._changed:
            if number != self.last_answered:
                return False
            self._store_answer(number, None)
            self.answers = {each: answer for each, answer in self.answers.items() if each != number}
        return True

    def await_answer(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait(seconds)

    def clip_path(self, number: int, side: str) -> Path:
        return self._path(number, f"-{side}.webp")

    def open(self, folder: Path, writes: bool, takes_later: bool) -> None:
        """The folder has the last word on each pair that it holds, and gets those that it has lost.

        Pairs that were asked after the checkpoint are left out, unless it `takes_later` ones.
        """
        answers, lost = dict(self.answers), dict(self.pairs)
        for number, pair, answer in self.stored_in(folder):
            if lost.pop(number, None) or takes_later:
                self.pairs[number], answers[number] = pair, answer or ""
        self.answers = {number: answer for number, answer in sorted(answers.items()) if answer}
        self.folder = folder if writes else None
        for number, (left, right) in lost.items():
            self._store(number, Segment(left), Segment(right), self.answers.get(number))

    def stored_in(self, folder: Path) -> Iterator[tuple[int, Pair, str | None]]:
        for path in sorted(folder.glob("*.safetensors")):
            if not re.fullmatch(r"[0-9]{6}", path.stem):
                continue
            stored = read_file(path, _KIND, _VERSION)
            for name, space in self._spaces.items():
                if not is_saved_space(space, stored[name]):
                    theirs = space_from_state(stored[name])
                    raise ConfigError(f"{path} has the {name} {theirs}, and this run has {space}.")
            yield int(path.stem), _pair([stored[side] for side in SIDES]), _read_answer(path.with_suffix(".txt"))

    def state_dict(self) -> dict[str, Any]:
        with self._changed:
            return {"pairs": dict(self.pairs), "answers": dict(self.answers)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pairs = {number: _pair(pair) for number, pair in state["pairs"].items()}
        self.answers = dict(state["answers"])

    def _store(self, number: int, left: Segment, right: Segment, answer: str | None = None) -> None:
        """The pair's own file comes after its clips, and never lies beside the answer to an earlier pair."""
        if self.folder is None:
            return
        self._store_answer(number, None)
        for side, segment in zip(SIDES, (left, right), strict=True):
            if segment.clip is not None:
                self._write(self.clip_path(number, side), segment.clip)
        state = {name: space_to_state(space) for name, space in self._spaces.items()}
        write_file(self._path(number, ".safetensors"), _KIND, _VERSION, dict(state, left=left.rows, right=right.rows))
        if answer is not None:
            self._store_answer(number, answer)

    def _store_answer(self, number: int, answer: str | None) -> None:
        if self.folder is not None:
            self._write(self._path(number, ".txt"), None if answer is None else f"{answer}\n".encode())

    def _path(self, number: int, ending: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{number:06}{ending}"

    def _write(self, path: Path, content: bytes | None) -> None:
        """None takes the file away."""
        try:
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True) if content is None else write_whole(path, content)
            sync_folder(path.parent)
        except OSError as error:
            raise TreadleError(
                f"Cannot write {path} ({error.strerror}). The earlier labels are as they were."
            ) from error


def _pair(segments: Any) -> Pair:
    left, right = map(to_arrays, segments)
    return left, right


def _read_answer(path: Path) -> str | None:
    if not path.exists():
        return None
    try:
        answer = path.read_text(encoding="utf-8-sig").strip().lower()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the answer in {path}: {error}. Save it as UTF-8.") from None
    if answer not in ANSWERS:
        raise ConfigError(f"{path} should hold one of the words {', '.join(ANSWERS)} (got {answer[:20]!r}).")
    return answer
