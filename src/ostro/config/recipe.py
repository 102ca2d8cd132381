"""The recipe: everything that decides a run."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from ostro.config.architecture import MODEL_KINDS, Architecture
from ostro.config.data import DataSection, TokenizerOrPath, TokenizerSection
from ostro.config.fields import (
    BUILT_IN,
    REPLACEABLE,
    WITHOUT_PLUGINS,
    Amount,
    BelowOne,
    Cadence,
    Choice,
    Count,
    Natural,
    Needs,
    OneOf,
    Options,
    Place,
    Positive,
    ReplacedBy,
    Section,
    Share,
    Stages,
    Trait,
    is_plugin,
    named,
    rising,
    shorthand,
)
from ostro.config.presets import PRESETS
from ostro.errors import InputError, nearest

Auto = Literal["auto"]
TASKS = BUILT_IN["task"]
Operation = Literal["attention", "linear", "cross_entropy", "grouped_matmul", "gradient_sum", "update"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)
ObjectiveChoice = Annotated[Choice, *named("objective")]
LossChoice = Annotated[Choice, *named("loss")]
UpdateChoice = Annotated[Choice, *named("update")]
ScheduleChoice = Annotated[Choice, *named("schedule")]
CallbackChoice = Annotated[Choice, *named("callback")]

_FP16 = Needs("precision", lambda precision: precision in ("auto", "fp16"), "`precision: fp16`")
_NEXT_TOKEN = Needs("objective", lambda objective: objective is None, "the next-token objective")
_MUON = Needs("name", lambda name: name == "muon", "`name: muon`")
_ADAM = Needs(
    "name", lambda name: name in BUILT_IN["optimizer"], "a built-in optimizer. A plug-in's takes it under `options`"
)
_BUILT_IN_OPTIMIZER = Needs("name", _ADAM.test, "a built-in optimizer")
_PLUGIN_OPTIMIZER = Needs("name", lambda name: name not in BUILT_IN["optimizer"], "a plug-in's optimizer")
_COOL_DOWN = Needs("schedule", lambda schedule: schedule in ("wsd", "1-sqrt"), "`schedule: wsd` or `1-sqrt`")
_DECAY = Needs(
    "schedule", lambda schedule: schedule in ("cosine", "linear", "wsd", "1-sqrt"), "a built-in schedule that decays"
)

# The kinds of plug-in that bear on the bits. The others only watch.
TRAINING_KINDS = (*MODEL_KINDS, "optimizer", "update", "schedule", "loss", "objective", "reward", "reader")


class Plugin(Section):
    path: Annotated[str, Trait.NO_BITS]
    """A Python file, a package's folder, or the name of an installed module."""
    sha256: Annotated[str | None, Field(pattern="^[0-9a-f]{64}$"), Trait.WRITTEN_BY_OSTRO] = None
    """The hash of its code, which the resolved recipe has."""
    copies: Annotated[str | None, Trait.NO_BITS, Trait.WRITTEN_BY_OSTRO] = None
    """Where a run keeps its copy of that code. Ostro sets this when it reads a run's recipe."""

    @property
    def is_path(self) -> bool:
        return not all(part.isidentifier() for part in self.path.split(".")) or self.path.endswith(".py")


class ForkSection(Section):
    parent: Annotated[Place, Trait.EVERYDAY] = Field(alias="from")
    """The run to start from. Its recipe fills in whatever this one leaves out."""
    step: Annotated[Natural | None, Trait.EVERYDAY] = None
    """The checkpoint to start from. Default: the last."""


class ModelSection(Architecture):
    preset: Annotated[str | None, Trait.NO_BITS, OneOf("origin"), Trait.EVERYDAY] = None
    """A released architecture to start from; the other keys override it."""
    start_from: Annotated[Place | None, OneOf("origin"), Trait.EVERYDAY] = Field(None, alias="from")
    """Continued pretraining or fine-tuning: the weights of a run, a checkpoint, a Hugging Face folder or a hub id."""

    @field_validator("preset")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name is not None and name not in PRESETS:
            raise ValueError(f"is no preset. Did you mean {nearest(name, PRESETS)}? There are: {', '.join(PRESETS)}")
        return name

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.preset and self.start_from:
            raise ValueError("should have `preset` or `from`, not both")
        return self

    def changes(self) -> dict[str, Any]:
        """Return the architecture's keys that the user set."""
        return self.model_dump(mode="json", include=self.model_fields_set - {"preset", "start_from"})

    @property
    def architecture(self) -> Architecture:
        return Architecture(**self.model_dump(exclude={"preset", "start_from"}))


class Demands(Section):
    """What a dry run has found an objective to need."""

    reads: Literal["text", "pairs", "prompts"] = "text"
    """What a record of the data is."""
    samples: Count = 1
    """The sequences of a batch that come from one record."""
    rows: Count = 1
    """The rows that the model runs on for each sequence."""
    flops: int = 0
    """What it adds to the FLOPs of one sequence, frozen models and sampling included."""
    parameters: Natural = 0
    """Its own parameters."""
    frozen_parameters: Natural = 0
    """Those of its frozen models."""


class TrainSection(Section):
    steps: Annotated[Count | None, OneOf("length"), Trait.EVERYDAY] = None
    """Length of the run. Default: 1000, unless `tokens` or `flops` is given."""
    tokens: Annotated[Count | None, OneOf("length"), Trait.EVERYDAY] = None
    """Train until this many tokens are reached, in place of `steps`."""
    flops: Annotated[Count | None, OneOf("length")] = None
    """Train until this many FLOPs are reached, in place of `steps`."""
    batch_size: Annotated[Count, Trait.EVERYDAY] = 8
    """Global batch size: sequences in a step, over all ranks."""
    batch_ramp: Stages[Count] | None = None
    """Batch size warm-up: other batch sizes for the first steps, as `[[batch_size, until_step], ...]`."""
    micro_batch_size: Annotated[Auto | Count, Trait.FREE_UNTIL_A_STEP, Trait.ANEW_IN_A_FORK, Trait.EVERYDAY] = "auto"
    """Sequences in one forward pass. Gradient accumulation makes up the batch size. The bits depend on it."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "fp8"], Trait.DECIDES_KERNELS, Trait.EVERYDAY] = "auto"
    """Mixed precision: the dtype of matmuls. `auto` is bf16 where the device has it and a step gains by it."""
    loss_scale: Annotated[Positive, _FP16] = 65536.0
    """fp16: the first scale of dynamic loss scaling. It halves on an overflow."""
    loss_scale_growth_steps: Annotated[Count, _FP16] = 2000
    """fp16: the loss scale doubles after this many steps with no overflow."""
    objective: Annotated[ObjectiveChoice | None, Trait.EVERYDAY] = None
    """`distill`, `dpo`, `grpo` or a plug-in's: it owns the forward pass and the loss. Default: the next token."""
    demands: Annotated[Demands, Trait.WRITTEN_BY_OSTRO] = Demands()
    """What the objective needs. Ostro measures this, and writes it into the resolved recipe."""
    z_loss: Annotated[Amount, _NEXT_TOKEN] = 0.0
    """Weight of the z-loss, the squared log-normaliser, in the objective. The logged loss leaves it out."""
    loss: Annotated[LossChoice | None, _NEXT_TOKEN] = None
    """A plug-in's loss to train on in place of the cross-entropy. It is logged as `objective`."""
    ema_decay: Annotated[Positive, Field(lt=1)] | None = None
    """Keep an exponential moving average (EMA) of the weights, with this decay at each update, such as 0.999."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(budget is not None for budget in (self.steps, self.tokens, self.flops)) > 1:
            raise ValueError("should have only one of `steps`, `tokens` and `flops`")
        for size in self.batch_sizes:
            if self.micro_batch_size != "auto" and size % self.micro_batch_size:
                raise ValueError(
                    f"has a micro_batch_size of {self.micro_batch_size}, which does not divide the batch "
                    f"size {size}. Change train.micro_batch_size or train.batch_size"
                )
        return self

    @property
    def batch_sizes(self) -> list[int]:
        return [*(size for size, _ in self.batch_ramp or []), self.batch_size]


class ParameterGroup(Section):
    match: str
    """A pattern for the names of parameters, or of modules that hold them. `*` stands for any text."""
    lr_factor: Amount | None = None
    """Multiplies their learning rate. Default: 1."""
    weight_decay: Amount | None = None
    """Their weight decay. Default: `optim.weight_decay` for matrices and embeddings, and 0 for the rest."""
    frozen: bool | None = None
    """Freeze them: no update, and no part in the gradient norm."""

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.lr_factor is None and self.weight_decay is None and self.frozen is None:
            raise ValueError("should set `lr_factor`, `weight_decay` or `frozen`")
        return self


Points = Annotated[list[tuple[Natural, Amount]], rising(0, "[step, share of the peak]")]


class OptimSection(Section):
    name: Annotated[str, *named("optimizer"), Trait.EVERYDAY] = "adamw"
    """`adamw`, a plug-in's, or `muon`, which orthogonalises the blocks' matrices and leaves the rest to AdamW."""
    options: Annotated[Options, _PLUGIN_OPTIMIZER] = {}
    """Arguments of a plug-in's optimizer, beside `lr` and `weight_decay`."""
    update: Annotated[UpdateChoice | None, _BUILT_IN_OPTIMIZER] = None
    """A plug-in's rule for applying AdamW's or Muon's direction to a weight, such as cautious weight decay."""
    groups: list[ParameterGroup] = []
    """Parameter groups with settings of their own. Where several match, the later wins."""
    lr: Annotated[Amount, Trait.EVERYDAY] = 6e-4
    """Peak learning rate."""
    betas: Annotated[tuple[BelowOne, BelowOne], _ADAM] = (0.9, 0.95)
    """Decay rates of Adam's first and second moments."""
    eps: Annotated[Positive, _ADAM] = 1e-8
    """Adam's epsilon, which is added to the root of the second moment."""
    muon_momentum: Annotated[BelowOne, _MUON] = 0.95
    """muon: decay rate of the matrices' momentum."""
    muon_rms: Annotated[Positive, _MUON] = 0.2
    """muon: a matrix's update has this root mean square, times the learning rate. AdamW's has about 0.2."""
    weight_decay: Annotated[Amount, Trait.EVERYDAY] = 0.1
    """Decoupled weight decay of matrices and embeddings. Norms and biases have none."""
    clip_norm: Amount | None = 1.0
    """Gradient clipping: the gradient is scaled down to this global norm. 0 or null turns it off."""
    schedule: Annotated[ScheduleChoice | Points, Trait.EVERYDAY] = "cosine"
    """`cosine`, `linear`, `constant`, `wsd`, `1-sqrt`, a plug-in's, or points `[[step, share of the peak], ...]`."""
    warmup_steps: Annotated[Auto | Natural, Trait.ANEW_IN_A_FORK, Trait.EVERYDAY] = "auto"
    """Steps of linear learning rate warm-up. `auto` is a twentieth of the run, at most 2000, and none for points."""
    warmup_from: Annotated[Literal["fork"] | Natural, Trait.ANEW_IN_A_FORK] = 0
    """The step after which the schedule begins, warm-up first. `fork` is the step that a fork starts from."""
    decay_steps: Annotated[Auto | Natural, Trait.ANEW_IN_A_FORK, _COOL_DOWN] = "auto"
    """wsd and 1-sqrt: the last steps, over which the learning rate decays (cool-down). `auto` is a fifth of the run."""
    final_lr_fraction: Annotated[Share, _DECAY] = 0.1
    """The minimum learning rate, reached at the last step, as a share of the peak."""

    @property
    def holds_the_peak(self) -> bool:
        return _COOL_DOWN.test(self.schedule)

    @property
    def optimizer(self) -> Choice:
        return self.options | {"name": self.name}


class CheckpointSection(Section):
    every: Annotated[Cadence, Trait.EVERYDAY] = 500
    """Steps between checkpoints, or `[[every, until_step], ...]`. Step 0 and the last are always saved."""
    every_minutes: Positive | None = 30.0
    """Also save when this long has passed since the last checkpoint. null is never."""
    keep: Annotated[Count, Trait.EVERYDAY] = 3
    """Recent checkpoints to keep, beside step 0, the permanent ones and the guard's anchors."""
    permanent: Cadence = 0
    """Steps between checkpoints that are never deleted, or `[[every, until_step], ...]`."""
    permanent_weights_only: bool = False
    """Drop the optimizer's state from a permanent checkpoint once it is no longer recent."""
    mirror: Place | None = None
    """An fsspec URL, such as `s3://bucket/run`, to keep a copy of the run in. A lost run folder is restored from it."""

    @model_validator(mode="after")
    def _no_unused_keys(self) -> Self:
        self.refuse_unused("permanent_weights_only", not self.permanent, "`permanent`")
        return self


class EvalTask(Section):
    task: str
    """`perplexity`, `wikitext`, `wikitext-103`, `lambada`, a plug-in's, or `lm-eval:` and a name or a YAML file."""
    name: str | None = None
    """What the results are filed under. Default: the task."""
    data: Place | None = None
    """The task's text. Default for wikitext and lambada: the public data set."""
    field: str | None = None
    """The field or column of `data` that holds the text. Default: the obvious one."""
    every: Cadence | None = None
    """The task's own schedule. Default: `eval.every`."""
    limit: Count | None = None
    """Score only the first so many items."""
    window: Count | None = None
    """The most tokens that the model sees at once. Default: `data.seq_len`, or an imported model's context."""
    stride: Count | None = None
    """perplexity: new tokens scored in each window. Default: the whole window."""
    per_item: bool = False
    """Also give each item's score, under `per_item`."""
    options: Options = {}
    """Arguments of a plug-in's task."""

    @model_validator(mode="after")
    def _fits_the_task(self, info: ValidationInfo) -> Self:
        harness = self.task.startswith("lm-eval:")
        if self.is_plugin and info.context == WITHOUT_PLUGINS:
            raise ValueError(
                f"names the unknown task {self.task!r}. Choose one of {', '.join(TASKS)}, "
                f"or write lm-eval:{self.task} for a task of lm-evaluation-harness"
            )
        if self.task == "perplexity" and not self.data:
            raise ValueError("needs `data`: the text to score")
        if harness and (self.data or self.field):
            raise ValueError("has `data`, but an lm-eval task names its data in its own YAML file")
        if self.stride and self.task != "perplexity":
            raise ValueError("has `stride`, which only `perplexity` uses")
        self.refuse_unused("options", not self.is_plugin, "a plug-in's task")
        self.refuse_unused("field", self.is_plugin, "a built-in task")
        return self

    @property
    def is_plugin(self) -> bool:
        return self.task not in TASKS and not self.task.startswith("lm-eval:")

    @property
    def task_file(self) -> str | None:
        """An lm-eval task's YAML file, which can run code."""
        is_file = self.task.startswith("lm-eval:") and self.task.lower().endswith((".yaml", ".yml"))
        return self.task.removeprefix("lm-eval:") if is_file else None

    @property
    def choice(self) -> Choice:
        return self.options | {"name": self.task}

    @property
    def label(self) -> str:
        return self.name or self.task


class EvalSection(Section):
    every: Annotated[Cadence, Trait.EVERYDAY] = 500
    """Steps between validations, or `[[every, until_step], ...]`. The last step is always validated."""
    max_tokens: Count = 2**20
    """A larger validation set is scored on this many tokens, spread evenly over it."""
    tasks: list[Annotated[EvalTask, *shorthand("task", str | EvalTask)]] = []
    """Evaluation tasks to run during training, and at its end."""
    sample_tokens: Natural = 64
    """Length of the sample that is generated when training ends. 0 generates none."""
    sample_prompt: str = ""
    """The text that the sample goes on from."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({task.label for task in self.tasks}) < len(self.tasks):
            raise ValueError("lists a task twice; give each a `name`")
        return self


class ProbesSection(Section):
    every: Cadence = 200
    """Steps between probes of training, or `[[every, until_step], ...]`. 0 turns them off."""
    validation_every: Cadence = 0
    """Steps between probes of the forward pass over the validation data."""
    micro_batches: Count = 1
    """How many of a step's micro-batches are probed, in a pass of their own."""
    activations: Annotated[dict[str, list[str]], Trait.REPLACED_WHOLE] = {
        "blocks.*.mlp.activation": ["histogram", "units"],
        "blocks.*": ["moments", "range"],
        "blocks.*.attention.attend": ["moments"],
    }
    """Statistics of outputs, by module pattern. `*` stands for one part of a name and `**` for any."""
    gradients: Annotated[dict[str, list[str]], Trait.REPLACED_WHOLE] = {"blocks.*": ["moments", "range"]}
    """Statistics of the gradients of outputs, by module pattern."""
    parameters: Annotated[dict[str, list[str]], Trait.REPLACED_WHOLE] = {"**": ["moments"]}
    """Statistics of weights, gradients, Adam's moments and updates, by parameter pattern."""
    noise_scale: bool = False
    """Also estimate the gradient noise scale at each probe of training."""
    noise_scale_parts: Annotated[Count, Field(ge=2)] = 8
    """The batch's micro-batches are divided into at most this many parts, whose gradients are compared."""
    plugins: list[str] = []
    """Python files that define only statistics. Unlike `plugins`, they are not copied, and may change on a resume."""

    @model_validator(mode="after")
    def _no_unused_keys(self) -> Self:
        self.refuse_unused("noise_scale", not self.every, "`every`")
        self.refuse_unused("noise_scale_parts", not self.noise_scale, "`noise_scale: true`")
        return self


class WandBSection(Section):
    project: str = "ostro"
    """The W&B project."""
    entity: str | None = None
    """The W&B team or user. Default: your own."""
    mode: Literal["online", "offline"] | None = None
    """`offline` writes to the run folder, for `wandb sync`. Default: as W&B is set up."""


class TrackersSection(Section):
    tensorboard: bool = True
    """Write TensorBoard's event files in the run folder."""
    wandb: Annotated[WandBSection | None, Trait.EVERYDAY] = None
    """Also log to Weights & Biases, with the `wandb` extra."""
    report: bool = True
    """Write report.html in the run folder whenever training ends."""
    custom: list[Annotated[Choice, *named("tracker")]] = []
    """Trackers that plug-ins register."""


class GuardSection(Section):
    enabled: bool = True
    """Skip the steps of a loss spike, and roll back divergences. When off, a non-finite step ends the run."""
    history: Annotated[Count, Field(ge=8)] = 64
    """Recent steps that a step is judged against."""
    sigmas: Positive = 8.0
    """An outlier lies this many robust deviations above the recent median."""
    loss_margin: Positive = 1.0
    """An outlying loss also lies at least this many nats above the median."""
    norm_factor: Annotated[Positive, Field(gt=1)] = 10.0
    """An outlying gradient norm is also at least this many times the median."""
    patience: Count = 5
    """This many bad losses in a row are a divergence."""
    lookback: Natural = 5
    """A rollback also passes over this many steps before the first bad one; 4 times more at each retry."""
    anchor_every: Count = 500
    """Steps between the checkpoints that a rollback goes back to."""
    lr_factor: Auto | Annotated[Positive, Field(le=1)] = "auto"
    """Each rollback multiplies the learning rate by this, from its anchor on. `auto` searches, if that is at fault."""
    stall_margin: Amount = 0.5
    """With `lr_factor: auto`, a loss this many nats above its best for `history` steps is a divergence. 0 is never."""
    max_rollbacks: Natural = 3
    """The run stops after this many rollbacks that each bought under `anchor_every` more steps."""
    crosscheck_every: Annotated[Natural, Trait.NO_BITS] = 200
    """Steps between checks for silent data corruption (SDC), in which ranks repeat passes. 0 turns all off."""
    skip_steps: list[Count | tuple[Count, Count]] = []
    """Steps, or `[first, last]` ranges, whose data is never learned from, even with the guard off."""

    @field_validator("skip_steps")
    @classmethod
    def _in_order(cls, spans: list[Any]) -> list[Any]:
        if any(isinstance(span, tuple) and span[0] > span[1] for span in spans):
            raise ValueError("has a range that ends before it begins")
        return spans

    @model_validator(mode="after")
    def _no_unused_keys(self) -> Self:
        self.refuse_unused("stall_margin", self.lr_factor != "auto", "`lr_factor: auto`")
        return self


class ParallelSection(Section):
    shard: Annotated[Literal["auto", "none", "optimizer", "full"], Trait.NO_BITS, Trait.EVERYDAY] = "auto"
    """What is sharded: nothing (DDP), gradients and optimizer state (ZeRO-2), or the weights too (FSDP, ZeRO-3)."""
    reduce: Literal["auto", "exact", "ordered", "native"] = "auto"
    """The gradient all-reduce: as integers, in the order of the micro-batches, or not bitwise reproducible."""
    replicas: Annotated[Count, Trait.NO_PORTABLE_BITS] = 1
    """Hybrid sharding (HSDP): this many groups of ranks each hold one sharded copy. `shard: auto` may raise a 1."""
    offload: Annotated[bool, Trait.NO_PORTABLE_BITS] = False
    """CPU offload: keep the sharded weights, gradients and optimizer state in host memory."""
    activation_checkpointing: Annotated[Literal["none", "all"] | Natural, Trait.NO_BITS, Trait.EVERYDAY] = "none"
    """Gradient checkpointing: blocks recomputed in the backward pass. None, all, or how many of each stage."""
    tensor: Annotated[Count, Trait.NO_PORTABLE_BITS] = 1
    """Tensor parallelism (TP): ranks that divide attention by head, the MLP by unit, the LM head by vocabulary."""
    pipeline: Annotated[Count, Trait.NO_PORTABLE_BITS] = 1
    """Pipeline parallelism (PP): stages that the layers are divided into, with as nearly equal FLOPs as can be."""
    expert: Annotated[Count, Trait.NO_BITS] = 1
    """Expert parallelism (EP): ranks that divide each layer's experts among them."""
    context: Count = 1
    """Context parallelism (CP): ranks that divide each sequence among them, and attention by head."""

    @model_validator(mode="after")
    def _needs_sharding(self) -> Self:
        if self.shard == "none" and (self.offload or self.replicas > 1):
            raise ValueError("has `offload` or `replicas`, which need `shard` to be optimizer, full or auto")
        return self

    @property
    def ranks_per_model(self) -> int:
        """The ranks that one micro-batch passes through."""
        return self.model_parts * self.context

    @property
    def model_parts(self) -> int:
        """The ranks among which the weights are divided before any sharding."""
        return self.tensor * self.pipeline

    def recomputed_blocks(self, layers: int) -> int:
        wanted = self.activation_checkpointing
        return layers if wanted == "all" else 0 if wanted == "none" else min(wanted, layers)


class RuntimeSection(Section):
    device: Annotated[Literal["auto", "cpu", "cuda"], Trait.NO_PORTABLE_BITS, Trait.DECIDES_KERNELS] = "auto"
    """`auto` is CUDA when there is a GPU."""
    threads: Annotated[Auto | Count, Trait.NO_PORTABLE_BITS, Trait.FREE_UNTIL_A_STEP] = "auto"
    """Threads in each process. On a CPU the bits depend on it, so `auto` ignores the number of ranks."""
    compile: Annotated[Auto | bool, Trait.FREE_UNTIL_A_STEP, Trait.DECIDES_KERNELS] = "auto"
    """Compile the blocks with `torch.compile`. `auto` does where they can be, and a step gains by it."""
    kernels: Annotated[
        Literal["auto", "reference"] | dict[Operation, str], Trait.FREE_UNTIL_A_STEP, Trait.DECIDES_KERNELS
    ] = "auto"
    """How each operation is computed: the fastest way, the plainest, or back ends by name, as `{attention: flex}`."""
    arithmetic: Annotated[Literal["native", "portable"], Trait.DECIDES_KERNELS] = "native"
    """`portable` is bitwise reproducible on any hardware, threads and torch version, and is slower."""
    time_limit_minutes: Annotated[Positive | None, Trait.NO_BITS, Trait.EVERYDAY] = None
    """Save and exit this long after each launch."""
    stall_minutes: Annotated[Auto | Amount, Trait.NO_BITS] = "auto"
    """Hang timeout: end a launch with no progress for this long. `auto` is 10, or 20 steps if longer. 0 is never."""


class PinsSection(Section):
    """What a run began from. A repeat is refused if one has changed, unless an override replaces it."""

    weights: Annotated[str | None, ReplacedBy("fork")] = None
    """The hash of the weights of `model.from` or `fork.from`."""
    url: Annotated[Place | None, ReplacedBy("model.from", "fork.from")] = None
    """The URL that they were downloaded from."""
    tokenizer: Annotated[str | None, ReplacedBy("tokenizer", "model.from", "fork", "data")] = None
    """The hash of the tokenizer and its chat templates."""
    data: Annotated[str | None, ReplacedBy("data.train", "data.validation", "fork")] = None
    """The hash of the training files."""
    frozen: Annotated[str | None, ReplacedBy("train.objective")] = None
    """The hash of the weights of the objective's frozen models."""


class Recipe(Section):
    run_dir: Annotated[str | None, Trait.NO_BITS, Trait.EVERYDAY] = None
    """The run's folder, shared by all machines. Default: runs/ and the recipe's name."""
    fork: Annotated[ForkSection | None, Trait.EVERYDAY] = None
    """Branch from another run's checkpoint, with its optimizer state, step and place in the data."""
    seed: Annotated[Natural, Trait.EVERYDAY] = 0
    """The random seed: decides the initial weights, the order of the data and dropout."""
    plugins: Annotated[list[Annotated[Plugin, *shorthand("path", str | Plugin)]], Trait.EVERYDAY] = []
    """Your own code, which registers parts with `ostro.extend`. It is executed, hashed and copied into the run."""
    callbacks: Annotated[list[CallbackChoice], Trait.NO_BITS] = []
    """Callbacks that plug-ins register."""
    tokenizer: Annotated[TokenizerOrPath, Trait.NO_BITS, Trait.EVERYDAY] = TokenizerSection()
    """A hub id, a folder, a tokenizer.json, or the keys below."""
    model: Annotated[ModelSection, Trait.DECIDES_KERNELS] = ModelSection()
    """The model."""
    data: DataSection = DataSection()
    """The text."""
    train: TrainSection = TrainSection()
    """Length, batches and precision."""
    optim: OptimSection = OptimSection()
    """The optimizer and its learning rate schedule."""
    checkpoint: Annotated[CheckpointSection, Trait.NO_BITS] = CheckpointSection()
    """When to save, and what to keep."""
    eval: Annotated[EvalSection, Trait.NO_BITS] = EvalSection()
    """Validation and evaluation tasks."""
    probes: Annotated[ProbesSection, Trait.NO_BITS] = ProbesSection()
    """Statistics from inside the model."""
    trackers: Annotated[TrackersSection, Trait.NO_BITS] = TrackersSection()
    """Experiment tracking: TensorBoard, W&B and the HTML report."""
    guard: GuardSection = GuardSection()
    """What to do about loss spikes, divergence and faulty hardware."""
    parallel: Annotated[ParallelSection, Trait.ONLY_ROUNDING] = ParallelSection()
    """Distributed training: data parallelism, sharding and model parallelism."""
    runtime: RuntimeSection = RuntimeSection()
    """Where and how it runs."""
    pins: Annotated[PinsSection, Trait.WRITTEN_BY_OSTRO] = PinsSection()
    """The contents of the run's inputs, which Ostro writes into the resolved recipe."""

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed

    def with_values(self, values: dict[str, Any]) -> Self:
        """Return a validated copy with some dotted keys replaced."""
        return type(self).of(self, values)

    @classmethod
    def of(cls, recipe: "Recipe", values: dict[str, Any]) -> Self:
        tree: Any = recipe.model_dump(mode="json", by_alias=True, exclude_unset=True)
        for key, value in values.items():
            *sections, last = key.split(".")
            node = tree
            for section in sections:
                node = node[int(section)] if isinstance(node, list) else node.setdefault(section, {})
            node[last] = value
        try:
            return cls.model_validate(tree)
        except ValidationError as error:  # a key that clashes with what an `auto` has become
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "The recipe"
            raise InputError(f"{place} {first['msg'].removeprefix('Value error, ')}.") from None


R = TypeVar("R", bound=Recipe)


class ResolvedTrain(TrainSection):
    steps: Count
    micro_batch_size: Count
    precision: Literal["fp32", "bf16", "fp16", "fp8"]


class ResolvedOptim(OptimSection):
    warmup_steps: Natural
    warmup_from: Natural = 0

    @property
    def cool_down_steps(self) -> int:
        return 0 if self.decay_steps == "auto" else self.decay_steps


class ResolvedRuntime(RuntimeSection):
    device: Literal["cpu", "cuda"]
    threads: Count
    compile: bool
    kernels: dict[Operation, str] = {}


class ResolvedRecipe(Recipe):
    """What a run stores and trains with: `setup.resolving.resolve` has replaced every `auto` that decides the bits."""

    train: ResolvedTrain
    optim: ResolvedOptim
    runtime: ResolvedRuntime


class Use(NamedTuple):
    kind: str
    choice: Choice
    key: str  # under which its options stand


def plugin_uses(recipe: Recipe) -> Iterator[Use]:
    """Yield each place where a recipe names something that a plug-in must register, or may replace."""
    objective = recipe.train.objective
    named: list[tuple[str, Any, str]] = [
        *((kind, choice, f"model.{kind}") for kind, choice in recipe.model.plugin_parts.items()),
        ("optimizer", recipe.optim.optimizer, "optim.options"),
        ("schedule", recipe.optim.schedule, "optim.schedule"),
        ("update", recipe.optim.update, "optim.update"),
        ("loss", recipe.train.loss, "train.loss"),
        ("objective", objective, "train.objective"),
        ("reward", objective.get("reward") if isinstance(objective, dict) else None, "train.objective.reward"),
        *(("reader", each.format, "data.train.format") for each in recipe.data.train),
        *(("reader", each.format, "data.validation.format") for each in recipe.data.validation),
        *(("callback", each, "callbacks") for each in recipe.callbacks),
        *(("tracker", each, "trackers.custom") for each in recipe.trackers.custom),
        *(("task", each.choice, "eval.tasks.options") for each in recipe.eval.tasks if each.is_plugin),
    ]
    for kind, choice, key in named:
        is_named = isinstance(choice, str) or (isinstance(choice, dict) and "name" in choice)
        if is_named and (bool(recipe.plugins) if kind in REPLACEABLE else is_plugin(kind, choice)):
            yield Use(kind, choice, key)
