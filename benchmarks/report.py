"""The time and size of the report on a run of 400,000 steps. The run is a short real one, written out again and
again, with a probe at the default interval."""

import random
import tempfile
from pathlib import Path

from benchmarks.common import run_ostro, show
from ostro import api
from ostro.runs.folder import RunFolder

STEPS, PROBE_EVERY = 400_000, 200
GPT2_DEPTH = {"model": {"preset": "gpt2-small", "layers": 12, "width": 32}, "probes.every": 1, "train.steps": 1}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(api.train("llama-tiny", GPT2_DEPTH | {"run_dir": f"{scratch}/run"}, nproc=1).run_dir)
        (line,) = run.metrics
        (probes,) = run.probes
        draw = random.Random(0)
        run.metrics.append(
            *(
                line
                | {key: step * line[key] for key in ("step", "tokens", "flops")}
                | {key: line[key] * draw.uniform(0.9, 1.1) for key in ("loss", "grad_norm", "tokens_per_second")}
                for step in range(2, STEPS + 1)
            )
        )
        for step in range(PROBE_EVERY, STEPS + 1, PROBE_EVERY):
            run.probes.append(probes | {"step": step})
        outcome = run_ostro("report", run.path)
        sizes = [round(path.stat().st_size / 1e6, 1) for path in (run.probes.path, Path(outcome.result["path"]))]
        show(["steps", "seconds", "probes, MB", "page, MB"], [STEPS, outcome.seconds, *sizes])


if __name__ == "__main__":
    main()
