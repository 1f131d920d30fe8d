"""Trains or resumes a model: `python -m farm.jobs.train --help`."""

import torch

import farm
from farm.jobs.checkpoints import Checkpoints
from farm.jobs.engine import DdpEngine, Engine
from farm.jobs.outputs import predict, write_predictions
from farm.jobs.ranks import Ranks, process_group
from farm.jobs.settings import Settings, parse_settings
from farm.jobs.tasks import TASKS, TRAINING_EXAMPLES, Batches, Task
from farm.jobs.zero import ZeroEngine


def log(ranks: Ranks, step: int, **metrics: float) -> None:
    if ranks.is_main:
        farm.report(step, **metrics)
    ranks.print_once(f"step={step} " + " ".join(f"{name}={value:.6g}" for name, value in metrics.items()))


def train(settings: Settings, task: Task, ranks: Ranks) -> None:
    if settings.batch_size * ranks.world_size > TRAINING_EXAMPLES:
        raise SystemExit(f"error: --batch-size over all ranks exceeds the {TRAINING_EXAMPLES} training examples")
    (inputs, targets), (eval_inputs, eval_targets) = task.data()
    examples = inputs.to(ranks.device), targets.to(ranks.device)
    batches = Batches(examples, settings.batch_size, settings.seed, ranks.rank, ranks.world_size)

    torch.manual_seed(settings.seed)
    model = task.model().to(ranks.device)
    engine: Engine = (DdpEngine if settings.engine == "ddp" else ZeroEngine)(model, settings, ranks)
    # The ranks start from the same weights, but each needs its own dropout masks.
    torch.manual_seed(settings.seed + 1 + ranks.rank)

    checkpoints = Checkpoints(settings, ranks, engine, batches)
    step = checkpoints.restore(settings.resume) if settings.resume else 0
    ranks.print_once(f"training {settings.model} with {settings.engine} on {ranks.world_size} x {ranks.device.type}")
    while step < settings.steps:
        step += 1
        lr = float(engine.scheduler.get_last_lr()[0])
        loss, grad_norm = engine.step([batches.take() for _ in range(settings.accumulate)], task.loss)
        log(ranks, step, loss=ranks.mean(loss), grad_norm=grad_norm, lr=lr)
        if settings.save_every and step % settings.save_every == 0:
            checkpoints.save(step)
        # All ranks must stop at the same step, or the others would wait forever in a collective.
        if ranks.any(farm.should_stop()):
            break
    checkpoints.save_final(step)

    # Every rank must predict, since ZeRO-3 gathers the weights from all of them.
    predictions = predict(model, eval_inputs.to(ranks.device))
    log(ranks, step, eval_loss=task.loss(predictions, eval_targets).item())
    if ranks.is_main:
        write_predictions(predictions, settings.out / "predictions.json")


def main() -> None:
    settings = parse_settings()
    with process_group() as ranks:
        train(settings, TASKS[settings.model], ranks)


if __name__ == "__main__":
    main()
