"""Recognises the families of training in which the loss need not fall: reinforcement learning and GANs."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from farm.events import Event
from farm.events.probe import OpposedOptimizers, Parameters, RlTrainer
from farm.model.context import StageInfo
from farm.series.names import CACHED_NAMES, EPISODE_RETURN, HELD_OUT, Kind, classify, is_whole_loss, words_of

Sign = Literal[
    "reward", "episode return", "rl only", "usually rl", "often rl", "preference", "supervised", "loss", "whole loss",
    "discriminator", "generator", "gan only", "reconstruction", "exploration", "score", "episode", "policy",
]  # fmt: skip

# These are searched for in the words of any name.
_SIGNS: dict[Sign, str] = {
    "rl only": r"\b((approx|ppo) kl|(pg|policy gradient|td|qf) loss|pg clipfrac|td error|exploration rate)\b",
    "usually rl": r"\b((policy|value|actor|critic|vf|q|pi) loss|loss (policy|value|actor|critic|q|pi)|advantages?"
    r"|clip (ratio|frac|fraction)|clipfrac|completions?|response length|rollouts?|rlhf)\b",
    "often rl": r"(?<!cross )\b(entropy|kl|epsilon|episode)\b",
    "preference": r"\b(chosen|reject|rejected|dpo)\b|\brewards? (margins?|accuracies)$|^(train )?margin$",
    "supervised": r"^(?!.*\brewards?\b).*\b(acc|accuracy|ppl|perplexity|cross entropy|mse|mae|rmse|elbo|recon)\b",
    "gan only": r"^(d (real|fake)|g gan|(loss )?scores (real|fake)|gradient penalty|wasserstein( d| distance)?)$",
    "exploration": r"\b(exploration rate|epsilon)$",
    "score": r"^((avg|average|mean|episode) )?score$",
    "episode": r"^(episode|game)$",
    "policy": r"\b((policy|actor|pi) loss|loss (policy|actor|pi))\b",
}
# These are searched for in the words of a loss's name.
_LOSS_SIGNS: dict[Sign, str] = {
    "discriminator": r"\b(d|dis|disc|discr|discrim|discriminator|dsc|netd|critic|c)\b",
    "generator": r"\b(g|gen|generator|netg|adv|adversarial)\b",
    "gan only": r"\b(gan|disc|discriminator)\b",
    "reconstruction": r"\b(rec|recon|recons|reconstruction|mel|cycle|pixel|pix|mse|mlm|nll)\b",
}
_SIGN_CHANGES = 3


@lru_cache(maxsize=CACHED_NAMES)
def signs_of(name: str) -> frozenset[Sign]:
    """What a metric's name suggests about the run that logs it."""
    words, kind = words_of(name), classify(name)[0]
    if name.startswith("probe/") or not HELD_OUT.isdisjoint(words):
        return frozenset()
    text = re.sub(r"\b(d|g|disc|gen)loss\b|\bloss([dg])\b", r"\1\2 loss", " ".join(words))
    signs = {sign for sign, pattern in _SIGNS.items() if re.search(pattern, text)}
    if kind is Kind.LOSS:
        signs |= {"loss", *(sign for sign, pattern in _LOSS_SIGNS.items() if re.search(pattern, text))}
        if is_whole_loss(name):
            signs.add("whole loss")
        if re.search(r"(?<![a-z])l1(?!\d)", name.lower()):
            signs.add("reconstruction")
    elif kind is Kind.REWARD:
        signs |= {"reward", "episode return"} if EPISODE_RETURN.search(text) else {"reward"}
    return frozenset(signs)


class Family:
    """Gathers evidence as a stage runs, so its answers may change. A `profile` in the suite overrules it."""

    def __init__(self, stage: StageInfo) -> None:
        self._stage = stage
        self._names: dict[Sign, str] = {}
        """The first name that gave each sign."""
        self._trainer = ""
        self._optimizers = 0
        self._has_opposed_optimizers = False
        self._last_loss, self._sign_changes = 0.0, 0

    def note_names(self, names: Iterable[str]) -> None:
        for name in names:
            for sign in signs_of(name):
                self._names.setdefault(sign, name)

    def note_loss(self, step: int, value: float) -> None:
        self._sign_changes += value * self._last_loss < 0
        self._last_loss = value or self._last_loss

    def note_event(self, event: Event) -> None:
        if isinstance(event, RlTrainer):
            self._trainer = event.name
        elif isinstance(event, OpposedOptimizers):
            self._has_opposed_optimizers = True
        elif isinstance(event, Parameters):
            self._optimizers = max(self._optimizers, event.optimizers)

    def name_with(self, sign: Sign) -> str | None:
        return self._names.get(sign)

    @property
    def scored_reward(self) -> str | None:
        """Game-playing scripts call their reward `score`. Returns that name if other names show such a script."""
        names = self._names
        plays = "policy" in names or ("episode" in names and "exploration" in names)
        is_the_only_reward = names.keys().isdisjoint(("reward", "preference", "supervised"))
        return names.get("score") if plays and is_the_only_reward and self._stage.profile != "supervised" else None

    @property
    def rl(self) -> str:
        """Why the stage is taken for reinforcement learning. It is empty if it is not."""
        stage, names = self._stage, self._names
        if stage.profile != "auto":
            return "its profile is rl" if stage.profile == "rl" else ""
        if "reward" in stage.series:
            return "`series` names its reward"
        if self._trainer:
            return f"it trains with {self._trainer}"
        if name := names.get("rl only") or names.get("episode return") or self.scored_reward:
            return f"it logs {name}"
        # Supervised runs log rewards too, so a reward alone proves nothing.
        if "reward" not in names or "preference" in names:
            return ""
        if other := names.get("usually rl") or ("supervised" not in names and names.get("often rl")):
            return f"it logs {names['reward']} and {other}"
        if "supervised" in names:
            return ""
        if "loss" not in names and "loss" not in stage.series:
            return f"it logs {names['reward']} and no loss"
        if self._sign_changes >= _SIGN_CHANGES:
            return f"it logs {names['reward']}, and its loss swings around 0 as a policy gradient's does"
        return ""

    @property
    def adversarial(self) -> str:
        """Why the stage is taken for adversarial training. It is empty if it is not."""
        names = self._names
        if self._stage.profile != "auto" or self.rl:
            return ""
        if self._optimizers == 1 and not self._has_opposed_optimizers and "whole loss" in names:
            # One optimizer that lowers one sum, as in ELECTRA, has no adversary whatever the parts are called.
            return ""
        if "discriminator" in names and "generator" in names and names["discriminator"] != names["generator"]:
            return f"it logs {names['discriminator']} and {names['generator']}"
        if "gan only" in names:
            return f"it logs {names['gan only']}"
        return "two optimizers take turns, and one's loss runs through the other's model" * self._has_opposed_optimizers

    @property
    def names_an_adversary(self) -> bool:
        """False if only the optimizers suggest a GAN. Some models that cooperate are trained in the same way."""
        return not self._names.keys().isdisjoint(("discriminator", "generator", "gan only"))
