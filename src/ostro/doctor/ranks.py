"""Judges the ranks against one another, and names those that differ, compute otherwise or are slow."""

import statistics
from collections import Counter
from collections.abc import Sequence

from ostro.doctor.checks import Check, RankInfo, count_ranks, listed
from ostro.doctor.devices import Measurement

MAX_ERROR = 100  # epsilons. Rounding costs a few; TF32 in place of fp32 costs thousands.
SLOW = 1.3  # times the median rank's time
GROSSLY_SLOW = {"cpu": 10, "cuda": 3}  # a CPU has other work, and may have cores of two kinds

TEST_THE_DEVICE = (
    "Run the doctor again without that device or machine. If the fault goes with it, take it out of service and test "
    "it (for a GPU, `nvidia-smi -q -d ECC` and `dcgmi diag -r 3`)."
)


def check_setup(ranks: list[RankInfo]) -> Check:
    setups = [
        ", ".join([each.hardware, *(f"{package} {version}" for package, version in each.versions.items())])
        for each in ranks
    ]
    figures = {"ranks": [{"host": each.host, "device": each.device, "hardware": each.hardware} for each in ranks]}
    odd = _outvoted(setups)
    if not odd:
        hosts = len({each.host for each in ranks})
        return Check("setup", "passed", f"{count_ranks(len(ranks))} on {hosts} host(s): {setups[0]}.", figures=figures)
    kinds = (
        f"{listed(each for each, own in zip(ranks, setups) if own == setup)}: {setup}" for setup in Counter(setups)
    )
    advice = "The promise holds only for one kind of device and one set of versions. Use the same on every machine."
    return Check("setup", "warning", f"The ranks differ. {'; '.join(kinds)}.", advice, odd, figures)


def check_arithmetic(ranks: list[RankInfo], results: list[Measurement]) -> Check:
    """Each rank by itself, which can tell the faulty one of two."""
    wrong = [each.rank for each, result in zip(ranks, results) if not result.error <= MAX_ERROR]  # NaN is wrong
    unsteady = [each.rank for each, result in zip(ranks, results) if not result.steady]
    figures = {"matmul_error_in_epsilons": [result.error for result in results]}
    if not wrong and not unsteady:
        worst = max(result.error for result in results)
        measured = f"Every kernel repeats its bits, and a matmul is within {worst:.1f} epsilon of fp64's."
        return Check("arithmetic", "passed", measured, figures=figures)
    findings = []
    advice = TEST_THE_DEVICE
    if wrong:
        errors = listed(f"{results[rank].error:.3g} epsilon on {ranks[rank]}" for rank in wrong)
        findings.append(f"A matmul is off fp64's by {errors}.")
        advice = f"See that nothing lowers the precision there, such as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE. {advice}"
    if unsteady:
        findings.append(f"The same kernel gave other bits when repeated on {listed(ranks[r] for r in unsteady)}.")
    return Check("arithmetic", "failed", " ".join(findings), advice, sorted({*wrong, *unsteady}), figures)


def check_agreement(ranks: list[RankInfo], results: list[Measurement]) -> Check:
    if len(ranks) == 1:
        return Check("agreement", "skipped", "There is one rank.", "To compare ranks, use --nproc or torchrun.")
    kernels = list(results[0].digests)
    odd = _outvoted([str(result.digests) for result in results])
    if not odd:
        return Check("agreement", "passed", f"All {len(ranks)} ranks get the same bits from {', '.join(kernels)}.")
    differing = ", ".join(name for name in kernels if len({result.digests[name] for result in results}) > 1)
    suspects = listed(ranks[rank] for rank in odd)
    if len(odd) == len(ranks):
        measured = f"The ranks get different bits from {differing}, and there is no majority: {suspects}."
    else:
        measured = f"Other bits than most ranks get came from {differing} on {suspects}."
    advice = f"Give every rank the same kind of device, driver, libraries and environment variables. {TEST_THE_DEVICE}"
    return Check("agreement", "failed", measured, advice, odd)


def check_speed(ranks: list[RankInfo], flops: list[float], precision: str) -> Check:
    usual = statistics.median_high(flops)  # of two ranks, the faster
    slow = [each for each in ranks if flops[each.rank] * SLOW < usual]
    figures = {"flops_per_second": flops}
    measured = f"{_speed(usual)} a rank in {precision}"
    if not slow:
        spread = f", from {_speed(min(flops))} to {_speed(max(flops))}" if len(ranks) > 1 else ""
        return Check("matmul speed", "passed", f"{measured}{spread}.", figures=figures)
    slow.sort(key=lambda each: flops[each.rank])
    measured += f", but only {listed(f'{_speed(flops[each.rank])} on {each}' for each in slow)}."
    gross = any(
        flops[each.rank] * GROSSLY_SLOW[each.device.partition(":")[0]] < usual and not each.shares_device
        for each in slow
    )
    advice = (
        "Every step waits for the slowest rank. Look there for other jobs, more ranks than devices, a power limit or "
        "overheating (`top`, `nvidia-smi -q -d PERFORMANCE`). If it stays slow, leave that machine out."
    )
    suspects = sorted(each.rank for each in slow)
    return Check("matmul speed", "failed" if gross else "warning", measured, advice, suspects, figures)


def _outvoted(values: Sequence[str]) -> list[int]:
    """The ranks that differ from most. If no value has a majority, that is all of them."""
    usual, votes = Counter(values).most_common(1)[0]
    return [rank for rank, value in enumerate(values) if value != usual or 2 * votes <= len(values)]


def _speed(flops: float) -> str:
    return f"{flops / 1e12:.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.1f} GFLOP/s"
