"""The peer: Ray Tune with a Stopper that ends a trial whose loss is NaN, and with actors reused."""

import contextlib
import io
import math

from ray import tune


class StopOnNan(tune.Stopper):
    def __call__(self, trial_id, result):
        return math.isnan(result["loss"])

    def stop_all(self):
        return False


def run_trials(folder, function, trials, gpus=1):
    tuner = tune.Tuner(
        tune.with_resources(function, {"cpu": 1, "gpu": gpus}),
        param_space={"folder": str(folder)},
        tune_config=tune.TuneConfig(num_samples=trials, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(folder / "trials"), stop=StopOnNan(), verbose=0),
    )
    with contextlib.redirect_stdout(io.StringIO()):
        assert not tuner.fit().errors
