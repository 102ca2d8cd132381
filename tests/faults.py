"""Faults to plant in a rank, and a real launcher whose ranks start in a moment."""

import itertools
import logging
import os
import signal
import time
from functools import partial

import torch
from torch import nn

from ostro import api
from ostro.progress import activity
from tests.ranks import Trainer, in_own_process
from tests.support import RunFolder
from validation.forked import forked_ranks


def launched(recipe, folder, overrides=None, fault=None, **options):
    """`api.train`, with `fault(local_rank)` called in each rank. Returns the run, and the error that ended it."""
    overrides = (overrides or {}) | {"run_dir": str(folder)}
    return RunFolder(folder), in_own_process(launch_forked, recipe, overrides, fault, options)


def launch_forked(recipe, overrides, fault, options):
    logging.getLogger().addHandler(logging.NullHandler())
    with forked_ranks(fault):
        try:
            api.train(recipe, overrides, **options)
        except api.OstroError as error:
            return error
    return None


def _before_each_step(action):
    step = Trainer.next_batch

    def watched(trainer):
        action(trainer, trainer.state.step + 1)
        return step(trainer)

    Trainer.next_batch = watched


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def sleep_for_ever():
    time.sleep(10**6)


def _raise():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def _stop_the_launcher_and_hang():
    os.kill(os.getppid(), signal.SIGTERM)
    sleep_for_ever()


MISHAPS = {
    "die": _die,
    "freeze": _freeze,
    "sleep": sleep_for_ever,
    "raise": _raise,
    "signal": _stop_the_launcher_and_hang,
}


def mishap(kind, victim, at, once=None):
    """At a step, or only the first time that it comes if `once` names a file to remember that in."""
    return partial(_plant_mishap, kind, victim, at, once)


def _plant_mishap(kind, victim, at, once, local_rank):
    def strike(_, step):
        if step == at and not (once and once.exists()):
            if once:
                once.touch()
            activity.mark()
            MISHAPS[kind]()

    if victim in (local_rank, "all"):
        _before_each_step(strike)


def wrong_arithmetic(victim, where="forward", every=1, steps=range(1, 10**6), factor=1.001):
    """In one training pass of `every`, the output of the first linear layer, or its weight's gradient, is off."""
    return partial(_plant_wrong_arithmetic, victim, where, every, steps, factor)


def _plant_wrong_arithmetic(victim, where, every, steps, factor, local_rank):
    passes, state = itertools.count(1), {}

    def forward(module, inputs, output):
        if not (module.training and state["step"] in steps and next(passes) % every == 0):
            return output
        if where == "forward":
            return output * factor
        return torch.addmm(output.flatten(0, 1), *_idle_product(module.weight, inputs[0], factor)).view_as(output)

    def note(trainer, step):
        if not state:
            next(each for each in trainer.model.modules() if isinstance(each, nn.Linear)).register_forward_hook(forward)
        state["step"] = step

    if victim == local_rank:
        _before_each_step(note)


def _idle_product(weight, x, factor):
    """Two matrices whose product is zero, and adds a share of its own gradient to the weight's."""
    zero = weight - weight.detach()
    zero.register_hook(lambda gradient: gradient * (factor - 1))
    return x.detach().flatten(0, 1), zero.T


def flipped_weight(victim, at, value, once):
    """Memory that fails: one element of a rank's copy of the weights changes before a step."""
    return partial(_plant_flipped_weight, victim, at, value, once)


def _plant_flipped_weight(victim, at, value, once, local_rank):
    def strike(trainer, step):
        if step == at and not once.exists():
            once.touch()
            trainer.layout.shards[-1].weight.view(-1)[0] = value

    if victim == local_rank:
        _before_each_step(strike)


def slow_evaluation(seconds, local_rank):
    """Each pass outside training takes so much longer."""

    def hook(module, *_):
        if not module.training:
            time.sleep(seconds)

    def plant(trainer, step):
        if step == trainer.steps:
            trainer.model.layers[0].register_forward_hook(hook)

    _before_each_step(plant)


def call_forked(function, *arguments, **options):
    """A function of the API that launches ranks."""
    return in_own_process(_call_forked, partial(function, *arguments, **options))


def _call_forked(call):
    with forked_ranks():
        return call()
