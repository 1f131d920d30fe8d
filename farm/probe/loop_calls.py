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
ZERO_GRAD = Topic()
"""`(owner)`, before an optimizer or a module clears its gradients."""
STEP = Topic()
"""`(update)`, before each step of each optimizer, once its gradients exist."""
STEP_DONE = Topic()
"""`(update)`, after it. The tracker has counted it, and has not yet sent its metrics."""
SCHEDULER = Topic()
"""`(scheduler)`, after a step of a learning rate scheduler, other than the one that its constructor takes."""
