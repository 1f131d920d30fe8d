"""The calls that make up a training loop. Adapters publish them, unless an engine makes them for the script."""

from .topics import Topic

BACKWARD = Topic()
"""`(roots, loss)`, before a backward pass. The loss is unscaled, and None if it is not one number."""
BACKWARD_DONE = Topic()
"""`()`, after it."""
UNSCALE = Topic()
"""`(scaler, optimizer)`, before `GradScaler.unscale_`, which `GradScaler.step` calls if the script has not."""
CLIP = Topic()
"""`(function, parameters, limit)`, before gradients are clipped. `function` is a name, and `parameters` a list."""
CLIP_DONE = Topic()
"""`()`, after that."""
ZERO_GRAD = Topic()
"""`(owner)`, before an optimizer or a module clears its gradients."""
FIRST_STEP = Topic()
"""`(update)`, just before the first `STEP` of each of torch's optimizers."""
STEP = Topic()
"""`(update)`, before each step of each optimizer, once its gradients exist."""
STEP_DONE = Topic()
"""`(update)`, after it. The tracker has counted it, and has not yet sent its metrics."""
SCHEDULER = Topic()
"""`(scheduler)`, after a step of a learning rate scheduler, other than the one that its constructor takes."""
SCHEDULER_ARGUMENT = Topic()
"""`(scheduler)`, just before `SCHEDULER`, if the step was given a position or a metric."""
NEW_OPTIMIZER, NEW_SCHEDULER = Topic(), Topic()
"""`(made)`, when torch's own constructor returns. That of a subclass may have more to do."""
SCALE = Topic()
"""`(scaler, outputs)`, before `GradScaler.scale`. The scaler may be disabled, here and in the next two."""
GET_SCALE = Topic()
"""`(scaler)`, before `GradScaler.get_scale`."""
SCALER_STEP = Topic()
"""`(scaler, optimizer)`, before `GradScaler.step`."""
