"""Finds where a log line counts the batches of an epoch or of an evaluation."""

import re
from dataclasses import dataclass
from typing import Literal

from farm.series.names import HELD_OUT

EVAL_WORDS = "|".join(sorted(HELD_OUT - {"dev", "test"})).encode()
# torchvision's `Epoch: [2]  [ 5/15]` and timm's `Train: 2 [ 5/15 ( 40%)]`, and the evaluations that go with them.
_EPOCH_BATCH = re.compile(
    rb"(?i)(?:\bepoch\S{0,8} *\[(?=\d+(?:/\d+)?\])|\btrain: (?=\d+ \[))(?P<epoch>\d+)(?:/\d+)?\]? *"
    rb"\[ *(?P<position>\d+)/ *(?P<total>\d+)(?:\]| \()"
)
# `| epoch 2 | 200/ 2983 batches |`, which many language-model scripts have from PyTorch's examples.
_EPOCH_OF_BATCHES = re.compile(rb"(?i)\bepoch:? *(?P<epoch>\d+)[ |,]+(?P<position>\d+)/ *(?P<total>\d+) batches\b")
_EVAL_BATCH = re.compile(
    rb"(?i)(?:\b(?:%s|test)(?P<ema>:? \(?ema\)?)?:? *|\bepoch\((?:val|test)\) *)(?:\[\d+\] *)?"
    rb"\[ *(?P<position>\d+)/ *(?P<total>\d+)\]" % EVAL_WORDS
)
# Keras 3's bar, Keras 2's, a bar of unknown length, and the line that `verbose=2` prints.
_KERAS_BAR = re.compile(
    r"(?<![\w./])(?P<position>\d+)/(?:Unknown +(?:- )?\d+s"
    r"|(?P<total>\d+) +(?:(?:━)+ |\[[=>.]{10,}\] - |(?P<summary>- \d+s - )))".encode()
)
# Lightning's rich bar. Its epochs count from 0, and its values may wrap onto further lines.
_RICH_BAR = re.compile(
    r"\bEpoch (?P<epoch>\d+)/-?\d+ (?:━|╸|╺|[- ]){1,400}(?P<position>\d+)/(?P<total>\d+) +\d+:\d\d:\d\d".encode()
)


@dataclass(slots=True)
class BatchCount:
    """A count of the batches within an epoch or an evaluation, other than a tqdm bar's."""

    style: Literal["keras", "keras summary", "rich", "training", "evaluation"]
    spans: dict[str, slice]

    def read(self, line: bytes, name: str) -> int:
        """Returns the `position`, `total` or `epoch`, or 0 if the line does not show it."""
        return int(line[self.spans[name]][:15]) if name in self.spans else 0


def find_batch_count(text: bytes) -> BatchCount | None:
    def spans(match: re.Match[bytes]) -> dict[str, slice]:
        return {name: slice(*match.span(name)) for name, found in match.groupdict().items() if found}

    if match := _RICH_BAR.search(text):
        return BatchCount("rich", spans(match))
    if match := _KERAS_BAR.search(text):
        return BatchCount("keras summary" if match["summary"] else "keras", spans(match))
    if match := _EVAL_BATCH.search(text):
        return BatchCount("evaluation", spans(match))
    match = _EPOCH_BATCH.search(text) or _EPOCH_OF_BATCHES.search(text)
    return BatchCount("training", spans(match)) if match else None
