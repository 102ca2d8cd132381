"""A callback that logs a smoothed loss and a weight's norm, and stops the run at a target.

ostro train quickstart 'plugins=[examples/callback.py]' 'callbacks=[{name: watch, stop_below: 5}]'
"""

from ostro import extend


@extend.callback("watch")
class Watch(extend.Callback):
    def __init__(self, stop_below: float = 0.0):
        self.stop_below = stop_below

    def on_step(self, step):
        # What is kept in `step.state` is saved with the run, so a resume logs the same.
        smoothed = step.state["loss"] = 0.9 * step.state.get("loss", step.loss) + 0.1 * step.loss
        step.log(smoothed_loss=smoothed, embedding_norm=step.weight("embedding.tokens").norm())
        if smoothed < self.stop_below:
            step.stop()
