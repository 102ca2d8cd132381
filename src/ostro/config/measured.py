"""What Ostro measures of a transformers model before its first step, and keeps in the resolved recipe."""

from ostro.config.fields import Natural, Positive, Section


class Findings(Section):
    """The defaults are right for any model."""

    chunked_loss: bool = False
    """Ostro's chunked loss gives the model's own, so the logits never exist at once."""
    logit_scale: Positive = 1.0
    """What the model multiplies its head's output by."""
    logit_cap: Positive | None = None
    """The soft cap that it then applies."""
    auxiliary_loss: bool = False
    """Its loss has terms beside the cross-entropy."""
    masks_documents: bool = False
    """It keeps apart documents whose positions restart."""
    cache: str | None = None
    """The argument that takes its cache, if generation gives the same with one."""
    unused: list[str] = []
    """Parameters that its loss does not depend on. They do not decay."""


class StockCounts(Section):
    class_name: str
    """transformers' class."""
    table_parameters: Natural
    """Those of the embeddings and the head."""
    idle_parameters: Natural
    """Those of the experts that a token does not pass through."""
    outer_flops: Natural
    """The FLOPs outside the blocks on one sequence, forward and backward."""
    idle_keys: list[str] = []
    """Those of its config that have no effect."""
    findings: Findings | None = None
    """What a trial on the host has shown, once there has been one."""
