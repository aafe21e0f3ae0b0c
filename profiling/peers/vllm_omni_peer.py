"""vllm-omni's MiniCPM-o code, as an oracle and a peer. Its modules import all of vLLM, so what is wanted of them is
picked out of their syntax trees and run by itself.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from antiphon.kernels.duplex_policy import Controls
from antiphon.model_defs.base.sampler import Sampling
from antiphon.profiling.peers.references import lift, reference

PACKAGE = "vllm_omni.model_executor.models.minicpmo_4_5"


def lifted(module: str, *names: str, **known: object) -> SimpleNamespace:
    """`lift`, for a module of vllm-omni's MiniCPM-o."""
    return lift(f"{PACKAGE}.{module}", *names, **known)


class RowLoop:
    """vllm-omni's duplex policy, for sessions that are all in open turns. Each call gives every row's next token."""

    def __init__(self, rows: int, controls: Controls, bad: Sequence[int], decode: Any, sampling: Sampling) -> None:
        name = "MiniCPMO45OmniForConditionalGeneration"
        policy = reference(f"{PACKAGE}.duplex.policy").MiniCPMO45DuplexPolicy
        known = {"MiniCPMO45DuplexPolicy": policy, "cached_property": cached_property, "suppress": suppress}
        kind = getattr(lifted("minicpmo_4_5_omni", name, **known), name)
        self.states = [SimpleNamespace(current_turn_ended=False, generated_tokens=[]) for _ in range(rows)]
        self.units: list[list[int]] = [[] for _ in range(rows)]
        self._ids = {f"{name}_token_id": token for name, token in controls._asdict().items()}
        self._model = kind.__new__(kind)
        tokenizer = SimpleNamespace(bad_token_ids=bad, all_special_ids=list(controls), decode=decode)
        vars(self._model).update(
            _minicpmo45_tokenizer=lambda: tokenizer, _minicpmo45_duplex_state_for_row=self.states.__getitem__
        )
        self._settings = {name: torch.full((rows,), value) for name, value in sampling._asdict().items()}
        self._greedy = not sampling.temperature

    def __call__(self, logits: Tensor) -> list[int]:
        model, tokens = self._model, []
        settings = {name: values.to(logits.device) for name, values in self._settings.items()}
        metadata = SimpleNamespace(output_token_ids=self.units, all_greedy=self._greedy, generators={}, **settings)
        for row, unit in enumerate(self.units):
            own = logits[row : row + 1].clone()
            token = model._sample_minicpmo45_native_duplex_row(own, metadata, row_idx=row, token_ids=self._ids)
            model._record_minicpmo45_duplex_terminator(row, token, self._ids)
            ended = token in model._minicpmo45_chunk_terminator_token_ids(self._ids)
            unit[:] = [] if ended else [*unit, token]
            tokens.append(token)
        return tokens
