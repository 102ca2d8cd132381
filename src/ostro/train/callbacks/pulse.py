"""Tells the heartbeat when training has begun and ended, and of each pass in between."""

from ostro.progress import SAVE, activity
from ostro.train.callbacks.interface import Callback, Launch
from ostro.train.trainer import Trainer


class Pulse(Callback):
    def __init__(self, trainer: Trainer) -> None:
        for layer in trainer.model.layers[:1]:  # so that a long step or evaluation shows its progress
            layer.register_forward_pre_hook(activity.mark_pass)

    def on_start(self, launch: Launch) -> None:
        activity.wait_for(None)

    def on_end(self, reason: str) -> None:
        activity.wait_for(SAVE)  # of the trackers and the report
