"""Which commits may still be the first bad one, and which to try next."""

from collections import Counter
from typing import Literal

Answer = Literal["good", "bad", "skip"]


class Candidates:
    """Sets of commits are kept as bit masks. The last key of `parents` must be the bad commit."""

    def __init__(self, parents: dict[str, list[str]]) -> None:
        self._commits, self.parents = list(parents), parents
        self._bits = {commit: 1 << index for index, commit in enumerate(parents)}
        self._ancestry: dict[str, int] = {}
        for commit, own in parents.items():
            self._ancestry[commit] = self._bits[commit]
            for parent in own:
                self._ancestry[commit] |= self._ancestry.get(parent, 0)
        self.answers: dict[str, list[Answer]] = {self._commits[-1]: ["bad"]}

    def record(self, commit: str, answer: Answer) -> None:
        self.answers.setdefault(commit, []).append(answer)

    def answer(self, commit: str) -> Answer | None:
        """The commit's result, by majority if it was tried more than once."""
        votes = Counter(each for each in self.answers.get(commit, ()) if each != "skip")
        return votes.most_common(1)[0][0] if votes else "skip" if commit in self.answers else None

    def _mask(self) -> int:
        bad = next((commit for commit in self._commits if self.answer(commit) == "bad"), self._commits[-1])
        mask = self._ancestry[bad]
        for commit in self.answers:
            # A good commit after a bad one is a fix or a fluke, and clears nothing.
            if self.answer(commit) == "good" and not self._ancestry[commit] & self._bits[bad]:
                mask &= ~self._ancestry[commit]
        return mask

    def remaining(self) -> list[str]:
        mask = self._mask()
        return [commit for commit in self._commits if self._bits[commit] & mask]

    def choose(self, count: int) -> list[str]:
        """Picks the untried commits that split the remaining ones most evenly."""
        untried = [commit for commit in self.remaining() if commit not in self.answers]
        parts = [self._mask()]
        chosen: list[str] = []
        while untried and len(chosen) < count:
            best = min(untried, key=lambda commit: sum(part.bit_count() ** 2 for part in self._split(parts, commit)))
            parts = self._split(parts, best)
            untried.remove(best)
            chosen.append(best)
        return chosen

    def _split(self, parts: list[int], commit: str) -> list[int]:
        ancestry = self._ancestry[commit]
        return [half for part in parts for half in (part & ancestry, part & ~ancestry) if half]
