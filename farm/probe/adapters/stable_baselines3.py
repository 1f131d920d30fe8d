"""Sees that Stable-Baselines3 trains, and what it logs, even with `verbose=0`."""

from typing import Any

from ..hooks import Hook, send
from ..script_metrics import send_logged

_LEARN, _DUMP = Hook("SB3 learn"), Hook("SB3 logger", "script_metrics")
_is_learning = False


def _on_learn(_: Any, algorithm: Any, *__: Any, **___: Any) -> None:
    global _is_learning
    _is_learning = True
    send("RlTrainer", name=f"Stable-Baselines3's {type(algorithm).__name__}")


def _dump(original: Any, logger: Any, /, step: int = 0) -> Any:
    # Imitation learning borrows this logger, and gives it other steps.
    if _is_learning:
        _DUMP.run(_send_values, logger, step)
    return original(logger, step)


def _send_values(logger: Any, step: int) -> None:
    values = {name: value for name, value in logger.name_to_value.items() if name != "time/total_timesteps"}
    send_logged(_DUMP, "framework", int(step) or None, values)


def attach(package: Any) -> None:
    _LEARN.after(package, "common.base_class.BaseAlgorithm._setup_learn", _on_learn)
    _DUMP.wrap(package, "common.logger.Logger.dump", _dump)
