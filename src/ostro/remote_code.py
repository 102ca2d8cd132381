"""The base classes of an export with plug-in parts, which transformers loads with `trust_remote_code=True`.

Exports import these names, so they are frozen.
"""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.modeling_outputs import CausalLMOutputWithPast

from ostro.config.architecture import Architecture
from ostro.evals.sampler import abilities_of
from ostro.model.attention import KVCache
from ostro.model.weights import filled, initial_weights, skeleton
from ostro.plugins.code import Code
from ostro.plugins.loading import running

_CACHE = ALL_CACHE_NAMES[0]  # the argument's name, which depends on the release of transformers
_MAX_CHECKED_LENGTH = 2048


class Config(PretrainedConfig):
    def __init__(self, ostro: dict[str, Any] | None = None, ostro_step: int | None = None, **settings: Any) -> None:
        self.ostro, self.ostro_step = ostro or {}, ostro_step
        self.hidden_size, self.num_hidden_layers = self.ostro.get("width"), self.ostro.get("layers")
        self.max_position_embeddings = self.ostro.get("context")
        super().__init__(**settings)


class Model(PreTrainedModel, GenerationMixin):
    plugins: ClassVar[dict[str, dict[str, bytes]]]  # by module, its files
    base_model_prefix = "model"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        architecture, default = Architecture(**config.ostro), torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # in which plug-ins are built
        try:
            with running([Code(module, Path(module), files) for module, files in self.plugins.items()]):
                self.model = skeleton(architecture)
                if torch.get_default_device().type != "meta":
                    filled(self.model, initial_weights(architecture, torch.initial_seed()))
        finally:
            torch.set_default_dtype(default)
        self.model.to(default).step = config.ostro_step
        for module in self.model.modules():
            module._non_persistent_buffers_set.clear()  # Ostro saves them all
        self._pads: bool | None = None
        self.post_init()

    def _init_weights(self, module: Any) -> None:
        pass

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        use_cache: bool = False,
        labels: Tensor | None = None,
        **others: Any,
    ) -> Any:
        """With a cache, `input_ids` are the tokens that it has yet to see."""
        self.model.precision = self.model.embedding.tokens.dtype
        cache = others.get(_CACHE)
        is_real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if ((is_real[:, 1:] > is_real[:, :-1]).sum(1) + is_real[:, 0] > 1).any():
            raise ValueError("This model takes padding only at the ends of a row. To generate, pad on the left.")
        positions, neighbours = others.get("position_ids"), (is_real[:, 1:] * is_real[:, :-1]).bool()
        if positions is not None and not cache and ((positions.diff() != 1) & neighbours).any():
            raise ValueError("This model takes no packed sequences: a row's position_ids should count up by one.")
        padding = (is_real.cumsum(1) == 0).sum(1)
        if use_cache and cache is None and not torch.is_grad_enabled() and self._can_cache():
            cache = [KVCache(0, padding if padding.any() else None) for _ in self.model.blocks]
        if cache or not padding.any():
            logits = self.model(input_ids, cache=cache)
        else:  # each row's padding moves to the right, where causal attention never looks
            rolled = torch.stack([row.roll(-int(count)) for row, count in zip(input_ids, padding)])
            logits = torch.stack([row.roll(int(count), 0) for row, count in zip(self.model(rolled), padding)])
        loss: Any = None if labels is None else torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE: cache})

    def _can_cache(self) -> bool:
        if self._pads is None:
            longest = min(self.model.config.context, _MAX_CHECKED_LENGTH)
            self._pads = self.dtype == torch.float32 and abilities_of(self.model, self.device, longest).pads
        return self._pads

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        cache = kwargs.get(_CACHE)
        unseen = input_ids[:, cache[0].length :] if cache else input_ids
        return {key: kwargs.get(key) for key in ("attention_mask", _CACHE, "use_cache")} | {"input_ids": unseen}

    def _reorder_cache(self, cache: list[KVCache], rows: Tensor) -> list[KVCache]:
        self.model.select_rows(cache, rows)
        return cache
