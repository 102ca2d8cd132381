"""What the doctor's ranks do: time and check their devices, collectives and kernels, and train the test runs.

The ranks are judged against one another, to name those that differ, compute otherwise or are slow. Every rank returns
the same checks.
"""

import hashlib
import logging
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ostro.config.recipe import ResolvedRecipe
from ostro.errors import RunError
from ostro.ops.check import examine, is_used
from ostro.ops.kernels import compute_dtype
from ostro.ops.plan import has_plain_attention, runnable
from ostro.runs.folder import RunFolder
from ostro.runtime import machine
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World, environment
from ostro.setup.tuning import local_hardware
from ostro.tools.doctor.checks import RANK_COUNT, REFERENCE, REPEAT, RESUME, Check, DoctorPlan, RankInfo, check_run
from ostro.tools.text import counted, listed
from ostro.tools.train import LaunchOptions, train_as_rank
from ostro.train.guard import Diverged

MATMUL_SIZE = {"cpu": 512, "cuda": 4096}
MATMUL_SECONDS = 0.5
MIN_REPEATS = 3
CHECKED_ROWS = 16  # of the matmul, against fp64 on the host
log = logging.getLogger("ostro")

ELEMENTS = {"cpu": 2**20, "cuda": 2**25}  # of fp32, in a rank's buffer
REPEATS = 4  # the first also connects
MODULUS = 2**24 - 3  # integers below this are exact in fp32

Exchange = tuple[Callable[[], object], Tensor, Tensor]  # what to call, the buffer that it fills, and with what

MAX_ERROR = 100  # epsilons. Rounding costs a few; TF32 in place of fp32 costs thousands.
SLOW = 1.3  # times the median rank's time
GROSSLY_SLOW = {"cpu": 10, "cuda": 3}  # a CPU has other work, and may have cores of two kinds

TEST_THE_DEVICE = (
    "Run the doctor again without that device or machine. If the fault goes with it, take it out of service and test "
    "it (for a GPU, `nvidia-smi -q -d ECC` and `dcgmi diag -r 3`)."
)

MAX_REFERENCE_SCORES = 2**28  # the reference's attention keeps them all


def run_checks(world: World, **values: Any) -> list[dict[str, Any]]:
    """Carry out a `DoctorPlan`, or on another number of ranks than its own, only the test run for those."""
    plan = DoctorPlan(**values)
    if world.size == plan.ranks:
        return list(map(asdict, _on_all_ranks(world, plan)))
    log.info("Training them on %s.", counted(world.size, "rank"))
    return [asdict(_test_run(world, plan, RANK_COUNT, [plan.last_step]))]


def _on_all_ranks(world: World, plan: DoctorPlan) -> Iterator[Check]:
    log.info("Testing the devices and the collectives of %s.", counted(world.size, "rank"))
    recipe = ResolvedRecipe.model_validate(plan.recipe)
    for check in check_hardware(world, recipe):
        if check.status == "failed":  # told at once, since training on such hardware may crash
            log.warning("The %s check failed. %s", check.name, check.measured)
        yield check
    with repeatable(world.device(recipe.runtime.device), recipe.runtime.threads):
        kernels = check_kernels(world, recipe)
    yield kernels

    log.info("Training steps %d to %d.", plan.first_step + 1, plan.last_step)
    if plan.recipe["runtime"]["compile"]:
        log.info("The first step compiles, which can take a minute or two.")
    _train(world, plan, REFERENCE, [plan.last_step])
    log.info("Training them again.")
    yield _test_run(world, plan, REPEAT, [plan.last_step])

    if plan.resume_step == plan.first_step:
        yield Check(RESUME, "skipped", "The recipe has only one step.", "Raise train.steps.")
        return
    log.info("Training them with a save and a resume at step %d.", plan.resume_step)
    yield _test_run(world, plan, RESUME, [plan.resume_step, plan.last_step])


def check_hardware(world: World, recipe: ResolvedRecipe) -> list[Check]:
    """Check the ranks with the device, the precision, the threads and the kernels that the recipe trains with."""
    device = world.device(recipe.runtime.device)
    threads = recipe.runtime.threads
    with repeatable(device, threads):
        ranks = describe_ranks(world, device, threads)
        results = measure_ranks(world, device, compute_dtype(recipe.train.precision))
        return [
            check_setup(ranks),
            check_arithmetic(ranks, results),
            check_agreement(ranks, results),
            check_speed(ranks, [result.flops for result in results], recipe.train.precision),
            *(check_collective(name, world, device, ranks) for name in COLLECTIVES),
        ]


def _train(world: World, plan: DoctorPlan, name: str, stops: list[int]) -> None:
    """Train a test run, in a launch for each stop. Each builds a new model and optimizer, from the disk alone."""
    run = RunFolder(plan.run_dir(name))
    for stop in stops:
        options = LaunchOptions(stop_at=stop, trust_code=True)  # screened already
        try:
            with _silenced(logging.INFO if name == REFERENCE else logging.WARNING):
                ending = train_as_rank(world, plan.recipe, {"run_dir": str(run.path)}, options)
        except Diverged as error:  # its last line points to the scratch folder, which is about to go
            raise RunError(f"The recipe diverges in its first steps. {str(error).splitlines()[0]}") from None
        if ending["signalled"]:
            raise RunError("The doctor was stopped before its checks were complete.")
    world.barrier()
    if world.is_main:
        shutil.rmtree(run.checkpoints.path, ignore_errors=True)  # so that the disk holds one run's at a time
    world.barrier()


def _test_run(world: World, plan: DoctorPlan, name: str, stops: list[int]) -> Check:
    _train(world, plan, name, stops)
    return Check(**world.broadcast_json(asdict(check_run(plan, name)) if world.is_main else None))


@contextmanager
def _silenced(level: int) -> Iterator[None]:
    """Mute the log: the runs' progress would count towards steps that never come, and their warnings repeat."""
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)


@dataclass(frozen=True)
class Measurement:
    flops: float  # a second, in the fastest of the matmuls
    error: float  # the matmul's, relative to fp64, in units of the precision's epsilon
    steady: bool  # every repeat gave the same bits
    digests: dict[str, str]  # of each kernel's results


def describe_ranks(world: World, device: torch.device, threads: int) -> list[RankInfo]:
    if device.type == "cuda":
        shares_device = world.local_size > torch.cuda.device_count()
    else:
        shares_device = world.local_size * threads > machine.cores()
    found = environment(device)
    mine = RankInfo(world.rank, found["host"], str(device), found["hardware"], found["versions"], shares_device)
    return [RankInfo(**each) for each in world.gather(asdict(mine))]


def measure_ranks(world: World, device: torch.device, dtype: torch.dtype) -> list[Measurement]:
    size = MATMUL_SIZE[device.type]
    left, right = _inputs(2, size, size).to(device, dtype)
    product = left @ right
    digests = {"matmul": _digest(product), **_kernel_digests(device, dtype)}
    steady = _kernel_digests(device, dtype).items() <= digests.items()

    world.barrier()  # all at once, as they train
    times: list[float] = []
    while len(times) < MIN_REPEATS or sum(times) < MATMUL_SECONDS:
        again = torch.empty_like(product)
        times.append(timed(partial(torch.mm, left, right, out=again), device))
        steady &= torch.equal(again, product)

    exact = left[:CHECKED_ROWS].cpu().double() @ right.cpu().double()
    error = float((product[:CHECKED_ROWS].cpu() - exact).norm() / exact.norm()) / torch.finfo(dtype).eps
    mine = Measurement(2 * size**3 / min(times), error, steady, digests)
    return [Measurement(**each) for each in world.gather(asdict(mine))]


def timed(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    began = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - began


def _inputs(*shape: int) -> Tensor:
    """Make exact inputs between -1 and 1, which are the same on any machine. torch's normal numbers are not."""
    return torch.randint(-(2**23), 2**23, shape, generator=torch.Generator().manual_seed(0)) * 2.0**-23


def _kernel_digests(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Hash the outputs and the gradients of what a transformer computes beside matmuls."""
    kernels: dict[str, Callable[[Tensor], Tensor]] = {
        "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
        "GELU": F.gelu,
        "softmax": lambda x: x.log_softmax(-1),
    }
    digests = {}
    for name, kernel in kernels.items():
        x, upstream = _inputs(2, 2, 4, 128, 64).to(device, dtype)
        output = kernel(x.requires_grad_())
        digests[name] = _digest(torch.stack([output, *torch.autograd.grad(output, x, upstream)]))
    return digests


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


def _all_reduce(world: World, places: Tensor) -> Exchange:
    pattern = places.flatten() % 251
    values = (pattern + world.rank + 1).float()
    expected = world.size * pattern + world.size * (world.size + 1) // 2  # exact on up to 5,000 ranks
    return lambda: dist.all_reduce(values, group=world.group), values, expected.float()


def _all_to_all(world: World, places: Tensor) -> Exchange:
    senders = torch.arange(world.size, device=places.device)[:, None]
    outgoing = _message(world.rank, places)
    incoming = torch.full_like(outgoing, -1)
    expected = _message(senders, places[world.rank])
    return lambda: dist.all_to_all_single(incoming, outgoing, group=world.group), incoming, expected


def _all_gather(world: World, places: Tensor) -> Exchange:
    expected = _message(torch.arange(world.size, device=places.device)[:, None], places[0])
    mine = expected[world.rank].clone()
    everyone = torch.full_like(expected, -1)
    return lambda: dist.all_gather(list(everyone), mine, world.group), everyone, expected


def _message(sender: int | Tensor, places: Tensor) -> Tensor:
    """Make values that differ by sender and by place, so that a misplaced piece shows."""
    return ((places * 31 + sender * 1_000_003) % MODULUS).float()


COLLECTIVES = {"all-reduce": _all_reduce, "all-to-all": _all_to_all, "all-gather": _all_gather}


def check_collective(name: str, world: World, device: torch.device, ranks: list[RankInfo]) -> Check:
    """Time a collective that training uses, on numbers whose result is known exactly."""
    if world.size == 1:
        return Check(name, "skipped", "There is one rank.", "To test the network, use --nproc or torchrun.")
    places = torch.arange(ELEMENTS[device.type] // world.size * world.size, device=device).view(world.size, -1)
    times = []
    errors = 0
    for _ in range(REPEATS):
        exchange, result, expected = COLLECTIVES[name](world, places)
        world.barrier()
        times.append(timed(exchange, device))
        errors += int((result != expected).sum())
    all_times, all_errors = zip(*world.gather([times, errors]))
    seconds = min(map(max, zip(*all_times)))  # a collective is over when its last rank is done
    size = 4 * places.numel()
    figures = {"bytes": size, "seconds": seconds}
    speed = f"{size / 2**20:.0f} MiB in {1000 * seconds:.1f} ms ({size / seconds / 1e9:.2f} GB/s)"
    wrong = [rank for rank, count in enumerate(all_errors) if count]
    if not wrong:
        return Check(name, "passed", f"{speed}, with the right result on every rank.", figures=figures)
    measured = f"{speed}, with {listed(f'{all_errors[rank]:,} wrong number(s) on {ranks[rank]}' for rank in wrong)}."
    advice = (
        "Data is damaged on its way, or in a sender's or a receiver's memory. Do not train here. Run the doctor on "
        "halves of the machines to find the one at fault. On GPUs, NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 tell "
        "which link it is."
    )
    return Check(name, "failed", measured, advice, wrong, figures)


def check_setup(ranks: list[RankInfo]) -> Check:
    setups = [
        ", ".join([each.hardware, *(f"{package} {version}" for package, version in each.versions.items())])
        for each in ranks
    ]
    figures = {"ranks": [{"host": each.host, "device": each.device, "hardware": each.hardware} for each in ranks]}
    odd = _outvoted(setups)
    if not odd:
        hosts = len({each.host for each in ranks})
        return Check(
            "setup", "passed", f"{counted(len(ranks), 'rank')} on {hosts} host(s): {setups[0]}.", figures=figures
        )
    kinds = (
        f"{listed(each for each, own in zip(ranks, setups) if own == setup)}: {setup}" for setup in Counter(setups)
    )
    advice = "The promise holds only for one kind of device and one set of versions. Use the same on every machine."
    return Check("setup", "warning", f"The ranks differ. {'; '.join(kinds)}.", advice, odd, figures)


def check_arithmetic(ranks: list[RankInfo], results: list[Measurement]) -> Check:
    """Check each rank's accuracy and repeatability by itself, which can tell the faulty one of two."""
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
    """Return the ranks that differ from most. If no value has a majority, that is all of them."""
    usual, votes = Counter(values).most_common(1)[0]
    return [rank for rank, value in enumerate(values) if value != usual or 2 * votes <= len(values)]


def _speed(flops: float) -> str:
    return f"{flops / 1e12:.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.1f} GFLOP/s"


def check_kernels(world: World, recipe: ResolvedRecipe) -> Check:
    """Check and time every back end that could run a recipe here. The times are only shown, and choose nothing.

    The main rank does the work, and every rank returns its result.
    """
    return Check(**world.broadcast_json(asdict(_time_kernels(world, recipe)) if world.is_main else None))


def _time_kernels(world: World, recipe: ResolvedRecipe) -> Check:
    if recipe.runtime.arithmetic == "portable":
        return Check("kernels", "skipped", "The portable kernels must give a known result at each launch.")
    device, chosen = world.device(recipe.runtime.device), recipe.runtime.kernels
    scores = recipe.train.micro_batch_size * recipe.model.heads * recipe.data.seq_len**2
    figures: dict[str, Any] = {}
    lines = []
    for operation in filter(lambda operation: is_used(operation, recipe), chosen):
        names = runnable(operation, recipe, local_hardware(recipe))
        if operation == "attention" and scores > MAX_REFERENCE_SCORES:
            keeps_scores = ["reference", *([] if has_plain_attention(recipe) else ["sdpa"])]
            names = [name for name in names if name == chosen[operation] or name not in keeps_scores]
        verdicts = {name: examine(operation, name, recipe, device, timed=True) for name in names}
        figures[operation] = {
            name: each._asdict() | {"chosen": name == chosen[operation]} for name, each in verdicts.items()
        }
        said = [
            f"{name}{' (chosen)' if name == chosen[operation] else ''} "
            + (each.fault or f"{1e3 * (each.seconds or 0):.3g} ms, off by {each.error:.0e}")
            for name, each in verdicts.items()
        ]
        lines.append(f"{operation}: {'; '.join(said)}.")
    faulty = [each for found in figures.values() for each in found.values() if each["fault"]]
    if any(each["chosen"] for each in faulty):
        return Check("kernels", "failed", "\n".join(lines), "Name another in runtime.kernels.", figures=figures)
    advice = "The run does not use the faulty ones." if faulty else None
    return Check("kernels", "warning" if faulty else "passed", "\n".join(lines), advice, figures=figures)
