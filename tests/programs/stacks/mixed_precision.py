"""Megatron's ways with weights and gradients, in plain torch: mixed_precision.py WAY[-FAULT]..."""

import functools
import sys

import torch
import torch.distributed as dist
from parts import MICRO_BATCHES, STEPS, batch, loss_of, network, run


class DecoupledSGD(torch.optim.Optimizer):
    """Like Transformer Engine's FusedAdam with `use_decoupled_grad`, it never looks at `.grad`."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each -= group["lr"] * each.decoupled_grad


def gather_in_main_grad(parameter):
    def move(_):
        parameter.main_grad += parameter.grad
        parameter.grad = None

    parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    parameter.register_post_accumulate_grad_hook(move)


def custom_backward(loss):
    options = {"keep_graph": False, "create_graph": False, "allow_unreachable": True, "accumulate_grad": True}
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(tensors=(loss,), grad_tensors=(torch.ones_like(loss),), inputs=(), **options)


def own_parts(parameters):
    """As in a distributed optimizer, the ranks divide one flat buffer, which may cut a parameter in two."""
    share = -(-sum(each.numel() for each in parameters) // dist.get_world_size())
    start = share * dist.get_rank()
    for each in parameters:
        if start < each.numel() and start + share > 0:
            yield each, slice(max(start, 0), start + share)
        start -= each.numel()


def train(way, fault=""):
    is_fp32 = way in ("main_grad", "decoupled", "views")
    reference, model = network(), network(dead=fault == "dead").to(torch.float32 if is_fp32 else torch.bfloat16)
    reference.to(model.head.weight.dtype).load_state_dict(model.state_dict())
    everything = list(model.parameters())
    trained = everything[:-2] if fault == "left_out" else everything
    for each in everything if way != "detached" else ():
        gather_in_main_grad(each)
    parts = dict(own_parts(trained)) if way in ("shards", "views") else dict.fromkeys(trained)

    def part_of(tensor, parameter):
        return tensor if parts[parameter] is None else tensor.view(-1)[parts[parameter]]

    held = {each: each if way in ("main_grad", "decoupled") else part_of(each.detach(), each).float() for each in parts}
    for each in held if way in ("linked", "shards") else ():
        each.main_param = held[each]
    if way == "flat":
        flat = torch.cat([each.flatten() for each in held.values()])
        flat.grad = torch.zeros_like(flat)
    # Vectors come first, as in a group without weight decay.
    groups = [{"params": [x for x in held.values() if (x.dim() > 1) == wide]} for wide in (False, True)]
    kind = DecoupledSGD if way == "decoupled" else torch.optim.AdamW
    optimizer = kind([flat] if way == "flat" else [each for each in groups if each["params"]], lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(STEPS):
        for micro in range(MICRO_BATCHES):
            x = batch(MICRO_BATCHES * step + micro, dist.get_rank(), model.head.weight.dtype)
            loss = loss_of(model, x) / MICRO_BATCHES
            if fault == "freed":
                # A pipeline frees its outputs, the loss among them, and leaves whatever the memory held.
                loss.data = torch.full((1,), torch.nan)
            custom_backward(loss)
        gradients = {}
        for each in everything:
            gradient = getattr(each, "main_grad", each.grad)
            gradients[each], each.grad = torch.zeros(each.shape) if gradient is None else gradient.float(), None
            if fault != "unsynced":
                dist.all_reduce(gradients[each])
        for each, master in held.items():
            setattr(master, "decoupled_grad" if way == "decoupled" else "grad", part_of(gradients[each], each))
        if fault == "cut_off" and step >= 3:
            held[model.body.bias].grad = None
        if way == "flat":
            torch.cat([each.grad.flatten() for each in held.values()], out=flat.grad)
        optimizer.step()
        scheduler.step()
        if way == "flat":
            torch.nn.utils.vector_to_parameters(flat, held.values())
        for each, master in held.items():
            if not (fault == "not_copied" and each is model.body.weight):
                part_of(each.data, each).copy_(master.detach())
            master.grad = None
        for each in trained if way in ("shards", "views") else ():
            whole = torch.zeros(each.shape)
            if each in held:
                part_of(whole, each).copy_(held[each])
            dist.all_reduce(whole)
            each.data.copy_(whole)
        for each in gradients.values():
            each.zero_()


def unrelated():
    """The optimizer's one tensor is neither a parameter nor a copy of any."""
    model, shift = network(), torch.zeros(2, 4)
    optimizer = torch.optim.SGD([shift], lr=0.1)
    for step in range(STEPS):
        x = (batch(step, dist.get_rank()) + shift.flatten()).requires_grad_()
        loss_of(model, x).backward()
        shift.grad = x.grad.sum(0).view(2, 4)
        optimizer.step()


cases = {case: functools.partial(train, *case.split("-")) for case in sys.argv} | {"unrelated": unrelated}
run(cases, lambda case: 1 if "-" in case and "shards" not in case and "unsynced" not in case else 2)
