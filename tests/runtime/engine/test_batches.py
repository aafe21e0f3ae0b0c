"""Prompts of any lengths share a few graphs. `rerun` stands in for a graph."""

import numpy as np
import pytest
import torch
from harness import assert_same, load, run_together, watching
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon.engine.batches import padded, warm_up_batches
from antiphon.engine.runner import Runner
from antiphon.model_defs.base.stage import PACKED_CALLS, PACKED_ROWS, PromptStage
from antiphon.profiling.gpu_check.graph_check import rerun


class Prompts(PromptStage):
    def forward(self, slots):
        raise NotImplementedError


def lengths(stage, inputs):
    return [len(row[0]) for row in padded(stage, [1] * len(inputs), inputs)[1]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.integers(1, 3000), st.sampled_from([64, 80, 2048]))
def test_every_wave_has_a_graph_and_no_row_is_empty_or_outgrows_the_context(data, budget, context):
    stage, counts = Prompts(budget, context), []
    while len(counts) < PACKED_CALLS and sum(counts) < budget and (not counts or data.draw(st.integers(0, 9))):
        most = min(context, budget - sum(counts))
        counts.append(data.draw(st.just(most) | st.integers(1, most)))
    wave = lengths(stage, [(np.zeros(count), 0) for count in counts])
    graphs = [lengths(stage, inputs) for inputs in warm_up_batches(stage, (np.zeros(5), 0), 1)]
    assert sum(wave) in map(sum, graphs)
    assert wave[: len(counts)] == counts
    assert all(len(rows) == PACKED_ROWS and 0 < min(rows) <= max(rows) <= context for rows in [wave, *graphs])


@pytest.mark.parametrize("model", ["personaplex", "voicechat"])
def test_different_prompts_in_one_graph_equal_eager_prefill(model):
    callers = [([np.zeros(2000, np.float32)], {"instructions": "Be so" + " kind" * n}) for n in range(4)]
    with load(model, sessions=4) as eager, load(model, sessions=4) as graphed:
        graphed._backend.engine.runner = Runner(torch.device("cpu"), rerun)
        with watching(graphed) as waves:
            results = run_together(graphed, callers)
        assert max(len(slots) for stage, slots in waves if stage.prefill) > 1
        assert any(shape.stage.prefill for shape in graphed._backend.engine.runner.graphs)
        for result, expected in zip(results, run_together(eager, callers), strict=True):
            assert_same(result, expected)
