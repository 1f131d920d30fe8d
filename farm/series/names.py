"""What a metric's name says about it."""

import re
from enum import Enum
from functools import lru_cache
from typing import Literal

Direction = Literal["higher", "lower", "both"]
CACHED_NAMES = 1 << 17
"""A cache of names must hold all of a record of 4 MB, or no name would be found in it again."""


class Kind(str, Enum):
    LOSS = "loss"
    """A training loss, or a part of one."""
    EVAL_LOSS = "eval_loss"
    EVAL = "eval"
    """Another measure of quality on held-out data; not its run time or throughput."""
    GRAD_NORM = "grad_norm"
    LR = "lr"
    REWARD = "reward"
    STEP_TIME = "step_time"
    """How long one step took, in the script's own unit."""
    LOSS_SCALE = "loss_scale"
    SKIPPED = "skipped"
    """Above zero where loss scaling skipped a step."""
    SYNC = "sync"
    """The accumulation flag."""
    EPOCH = "epoch"
    MEMORY = "memory"
    OTHER = "other"


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


RUNNING_LOSS = "running loss"
"""The loss in the redraws of Keras's bar. Its steps differ from run to run, so it is never compared with another's."""
HELD_OUT = _set("eval evals evaluation evaluate evaluating val valid validate validation validating test testing dev")
_SETTING = _set(
    "weight weights coef coeff coefficient lambda alpha beta factor threshold interval every freq frequency type "
    "clip clipping decay warmup patience size window target tolerance multiplier mult smoothing power"
)
_STATISTIC = _set(
    "best lowest highest prev previous std var variance min max delta diff change count num ratio initial base peak"
)
_COST = _set(
    "time runtime second seconds sec ms s duration elapsed throughput speed steps step samples iters iter batches "
    "batch epoch epochs tokens memory mem mfu tps flops tflops examples episodes n seed workers split"
)
# A name such as `loss_ema_samples` or `log_loss_steps` gives a length, not a loss.
_LENGTHS = _set("samples steps iters iterations batches epochs")
_SPANS = _set("ema smooth log print report start ramp")
_LOSSES = _set("loss losses nll xent")
_WHOLE_LOSS = (
    "loss", "train loss", "training loss", "total loss", "train total loss", "loss total", "loss train", "lm loss",
    "train lm loss", "train loss step", "training loss step", "loss step", "step loss", "batch loss",
)  # fmt: skip
_STEPS = (
    "global step", "trainer global step", "train global step", "training global step", "step", "train step",
    "training step", "iteration", "iter", "iter num", "it", "update", "num updates", "global steps", "current steps",
    "training iteration", "time total timesteps", "misc total timesteps", "total env interacts",
)  # fmt: skip
EPISODE_RETURN = re.compile(r"\b(ep|episode|episodes|episodic) (rew|rewards?|ret|returns?)\b|\beprewmean$")
_RETURN = re.compile(r"^(train )?((avg|average|mean|total) return|returns? (avg|mean)|return|rew)$|\bscore mean$")
# A reward with one of these words is a part of the reward, or a smoothed copy of it.
_LESSER_REWARD = _set("chosen rejected reject margin margins accuracies non kl penalty intrinsic running ema smoothed")
_PATTERNS = [
    (Kind.GRAD_NORM, r"\b(grad(ient)?s? (l )?norm|gradnorm|grdn|gnorm|grad norm total)\b|^(total )?norm$"),
    (Kind.LR, r"\b(lr|learning rate)\b"),
    (Kind.STEP_TIME, r"\b(step time|iter(ation)? time|time per (step|iteration)|updt s|timing s step)\b|^dt$"),
    (Kind.SKIPPED, r"\b(skipped|overflow|found inf)\b"),
    (Kind.SYNC, r"\b(sync gradients|sync grads?|grad sync|accumulation boundary)$|^(is |did |do )?sync$"),
    (Kind.EPOCH, r"^(train )?(epoch|epch)$"),
    (Kind.MEMORY, r"\b(memory|mem)\b"),
]
_HIGHER_IS_BETTER = _set(
    "acc accuracy score reward rewards rew return success f precision recall auc auroc map iou miou bleu rouge "
    "psnr ssim em match pass top dice"
)
_LOWER_IS_BETTER = _LOSSES | _set("error err ppl perplexity wer cer mse mae rmse fid bpb bpc")
_SCORE = re.compile(
    r"(?i)(?<![a-z])(acc|accuracy|wer|cer|map|m?iou|dice|bleu|rougel?|fid|auc|auroc|psnr|ssim|f1)(?![a-z])"
)


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(maxsize=CACHED_NAMES)
def step_place(name: str) -> int | None:
    """If the name means the step, returns its priority among such names. The lowest is used."""
    text = " ".join(words_of(name))
    return _STEPS.index(text) if text in _STEPS else None


def direction(name: str) -> Direction:
    """Whether higher or lower values are better, or `both` if the name does not say."""
    words = set(words_of(name))
    if words & _LOWER_IS_BETTER and not words & {"reward", "rewards"}:
        return "lower"
    return "higher" if words & _HIGHER_IS_BETTER else "both"


def is_score(name: str) -> bool:
    """True for a name such as `wer` or `mAP`, which measures quality without saying on which data."""
    return classify(name)[0] is Kind.OTHER and bool(_SCORE.search(name)) and _STATISTIC.isdisjoint(words_of(name))


def is_whole_loss(name: str) -> bool:
    """True for a name such as `loss` or `train/total_loss`, as opposed to that of a part of the loss."""
    return " ".join(words_of(name)) in _WHOLE_LOSS


@lru_cache(maxsize=CACHED_NAMES)
def classify(name: str) -> tuple[Kind, int]:
    """Returns the name's kind, and its priority among names of that kind. The lowest is taken as the main one."""
    ordered = words_of(name)
    if re.fullmatch(r"(train )?(err [dg]|[dg] (cost|err)|(d|g|disc|gen|ae)loss|loss[dg])", " ".join(ordered)):
        # GAN scripts spell their losses in these ways too.
        return Kind.LOSS, len(_WHOLE_LOSS) + 1
    words, text = set(ordered), " ".join(ordered)
    measured = ordered[-1:] == ["loss"] or re.search(r"\b(before|after|pre|post) clip", text)
    if words & _SETTING and not measured:
        return Kind.OTHER, 0
    if words & _LOSSES and ordered[-1] in _LENGTHS and words & _SPANS:
        return Kind.OTHER, 0
    if re.search(r"\b(loss|grad|amp) scal(e|er|ing)$", text) and not words & _STATISTIC:
        return Kind.LOSS_SCALE, len(ordered)
    rewards = bool(words & {"reward", "rewards"}) and ordered[-1] != "loss"
    loss = bool(words & _LOSSES) and not rewards and not words & {"ppl", "perplexity", "time", "acc", "accuracy"}
    for kind, pattern in _PATTERNS:
        if re.search(pattern, text) and not words & HELD_OUT and not (loss and ordered[-1] in _LOSSES):
            is_setting = kind in (Kind.GRAD_NORM, Kind.LR) and words & (_STATISTIC | {"steps", "end", "final"})
            return (Kind.OTHER, 0) if is_setting else (kind, len(ordered))
    if words & _STATISTIC:
        return Kind.OTHER, 0
    if words & HELD_OUT:
        if loss:
            return Kind.EVAL_LOSS, len(ordered) + ("test" in words)
        return (Kind.OTHER, 0) if words & _COST and direction(name) == "both" else (Kind.EVAL, len(ordered))
    if not loss and (rewards or EPISODE_RETURN.search(text) or _RETURN.search(text)):
        if words & {"time", "timing", "seconds", "scale"}:
            return Kind.OTHER, 0
        return Kind.REWARD, len(ordered) + 10 * (not EPISODE_RETURN.search(text)) + 20 * bool(words & _LESSER_REWARD)
    if not loss:
        return Kind.OTHER, 0
    if text in _WHOLE_LOSS:
        return Kind.LOSS, _WHOLE_LOSS.index(text)
    is_whole = words <= _LOSSES | _set("train training total avg average mean running global metrics epoch smoothed")
    return Kind.LOSS, len(_WHOLE_LOSS) + (not is_whole)
