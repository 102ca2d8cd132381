"""The reasons for a launch to end."""

import logging
import signal
import threading
import time

from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")


class Stopper:
    def __init__(self, stop_at: int | None, began: float, minutes: float | None) -> None:
        self.stop_at = stop_at
        self.deadline = minutes and began + 60 * minutes
        self.signalled = False

    def on_signal(self, number: int) -> None:
        if self.signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signalled:  # from a thread, since the signal may have come in the middle of a message
            words = "Asked to stop: saving after this step. Ctrl-C again exits without saving."
            threading.Thread(target=log.info, args=[words], daemon=True).start()
        self.signalled = True

    def reason(self, trainer: Trainer, asked: bool = False) -> str | None:
        """The same on every rank. `asked` is a callback's wish."""
        late = bool(self.deadline and time.time() > self.deadline)
        reasons = dict(zip(("signal", "time limit", "callback"), trainer.world.any(self.signalled, late, asked)))
        if trainer.state.step >= trainer.steps:
            return "finished"
        if self.stop_at is not None and trainer.state.step >= self.stop_at:
            return "stop-at"
        return next((reason for reason, holds in reasons.items() if holds), None)
