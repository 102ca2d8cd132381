"""Which of each sequence's tokens a pass computes."""

from torch import Tensor


class SequenceShard:
    """The stretch of each sequence that is at hand. This one is all of it; a subclass has peers."""

    def own(self, values: Tensor) -> Tensor:
        """Of [B, T, ...]."""
        return values

    def averaged(self, counts: Tensor) -> Tensor:
        """Over the stretches."""
        return counts


WHOLE_SEQUENCE = SequenceShard()
