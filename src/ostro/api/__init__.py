"""Ostro's public surface: one function for each command, with its result's type, and the errors.

Messages and progress go to the `ostro` logger.

    from ostro import api

    result = api.train("quickstart", {"train.steps": 100})
    print(api.generate(result.run_dir, "def "))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ostro.analysis.comparison import Comparison
    from ostro.analysis.planning import Plan
    from ostro.analysis.ranking import Sweep
    from ostro.analysis.replay import Replay
    from ostro.analysis.scaling import ScalingLaw
    from ostro.analysis.status import RunStatus, Status
    from ostro.analysis.stretches import Audit
    from ostro.analysis.tracing import Match, Trace, TracedText
    from ostro.api.auditing import audit
    from ostro.api.checkup import doctor
    from ostro.api.corpora import Prepared, SeenBatch, batch, prepare
    from ostro.api.exporting import Exported, export
    from ostro.api.inference import evaluate, evaluate_checkpoints, generate, load
    from ostro.api.monitoring import status
    from ostro.api.planning import plan
    from ostro.api.replaying import compare, replay
    from ostro.api.slurm import SlurmJob, launch_slurm
    from ostro.api.studies import report, scaling
    from ostro.api.sweeps import sweep
    from ostro.api.tracing import trace
    from ostro.api.training import train
    from ostro.api.verifying import Verification, verify
    from ostro.config.loader import load_recipe
    from ostro.config.recipe import Recipe
    from ostro.doctor.checks import Check, Diagnosis
    from ostro.errors import InputError, Interrupted, OstroError, RunError
    from ostro.evals.scoring import Scorer
    from ostro.train.result import TrainResult

__all__ = [
    "Audit",
    "Check",
    "Comparison",
    "Diagnosis",
    "Exported",
    "InputError",
    "Interrupted",
    "Match",
    "OstroError",
    "Plan",
    "Prepared",
    "Recipe",
    "Replay",
    "RunError",
    "RunStatus",
    "ScalingLaw",
    "Scorer",
    "SeenBatch",
    "SlurmJob",
    "Status",
    "Sweep",
    "Trace",
    "TracedText",
    "TrainResult",
    "Verification",
    "audit",
    "batch",
    "compare",
    "doctor",
    "evaluate",
    "evaluate_checkpoints",
    "export",
    "generate",
    "launch_slurm",
    "load",
    "load_recipe",
    "plan",
    "prepare",
    "replay",
    "report",
    "scaling",
    "status",
    "sweep",
    "trace",
    "train",
    "verify",
]

# Imported on first use, so that a command pays only for what it needs.
_MODULES = {
    "analysis.comparison": ("Comparison",),
    "analysis.planning": ("Plan",),
    "analysis.ranking": ("Sweep",),
    "analysis.replay": ("Replay",),
    "analysis.scaling": ("ScalingLaw",),
    "analysis.status": ("RunStatus", "Status"),
    "analysis.tracing": ("Match", "Trace", "TracedText"),
    "analysis.stretches": ("Audit",),
    "api.auditing": ("audit",),
    "api.checkup": ("doctor",),
    "api.corpora": ("Prepared", "SeenBatch", "batch", "prepare"),
    "api.exporting": ("Exported", "export"),
    "api.inference": ("evaluate", "evaluate_checkpoints", "generate", "load"),
    "api.monitoring": ("status",),
    "api.planning": ("plan",),
    "api.replaying": ("compare", "replay"),
    "api.slurm": ("SlurmJob", "launch_slurm"),
    "api.studies": ("report", "scaling"),
    "api.sweeps": ("sweep",),
    "api.tracing": ("trace",),
    "api.training": ("train",),
    "api.verifying": ("Verification", "verify"),
    "config.loader": ("load_recipe",),
    "config.recipe": ("Recipe",),
    "doctor.checks": ("Check", "Diagnosis"),
    "errors": ("InputError", "Interrupted", "OstroError", "RunError"),
    "evals.scoring": ("Scorer",),
    "train.result": ("TrainResult",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"ostro.{module}"), name)
    raise AttributeError(f"module 'ostro.api' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
