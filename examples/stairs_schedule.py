"""A learning rate that drops in equal stretches. Warm-up multiplies it.

ostro train quickstart 'plugins=[examples/stairs_schedule.py]' optim.schedule=stairs optim.schedule.stairs=4
"""

from ostro import extend


@extend.schedule("stairs")
def stairs(step: int, steps: int, stairs: int = 3, factor: float = 0.3) -> float:
    return factor ** ((step - 1) * stairs // steps)
