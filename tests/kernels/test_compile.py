"""Compiles what the full-size models launch, for A100, Ada cards, H100 and GB200. Needs no GPU."""

import ast
from importlib import import_module
from pathlib import Path

import pytest
import torch

from antiphon import kernels
from antiphon.engine.sizing import MOST_SESSIONS
from antiphon.kernels.support import triton_api, tuning
from antiphon.model_defs.base.memory import KvCache
from antiphon.model_defs.registry import MODELS

launch_log = pytest.importorskip("launch_log", reason="needs Triton")
tl = triton_api.tl

FILES = list(Path(kernels.__file__).parent.glob("*.py"))
PAGELESS = ("mimi", "piper")
# Between them, these launch every kernel.
SAMPLE = [
    ("personaplex", "fp8", "int4"),
    ("voicechat", "fp8", "fp8"),
    ("easymagpie", "bfloat16", None),
    ("minicpm-o", "bfloat16", "int8"),
    ("piper high", "bfloat16", None),
]
EVERY_SETTING = [(model, precision, None) for model in (*MODELS, "piper high") for precision in ("bfloat16", "float32")]
EVERY_SETTING += [(model, "fp8", kind) for model in MODELS if model not in PAGELESS for kind in KvCache]

# ptxas spills two registers in these kernels of vLLM's, to fit one more block on a multiprocessor.
KNOWN_SPILLS = {(100, "cascade", "int4"): "_attn_packed", (100, "voicechat", "fp8"): "kernel_unified_attention"}

both_cards = pytest.mark.parametrize("architecture", [90, 100], ids="sm_{}".format)


def launched_in(*paths):
    """The names in every `name[grid](...)` of these files."""
    return {
        node.func.value.id
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript) and isinstance(node.func.value, ast.Name)
    }


def assert_no_faults(launches, known_spill=None):
    faults = [
        fault
        for launch in launches
        for fault in launch.faults()
        if not (launch.name == known_spill and fault.endswith("spills 8 bytes"))
    ]
    assert not faults, "\n".join(faults)


def assert_none_compiles_in_a_call(card, stages):
    known = set(card.launches)
    card.serve(stages)
    late = [f"{launch.name} in {launch.when}" for key, launch in card.launches.items() if key not in known]
    assert not late, f"compiled during a call: {late}"


def run_the_sample(card):
    for model, precision, pages in SAMPLE:
        if card.target.arch < 89:  # it has no fp8
            precision, pages = "bfloat16", "int8" if pages == "fp8" else pages
        card.load(model, precision, pages, sessions=1)
        card.warm_up(card.model.stages, slice(1))


def test_every_kernel_has_launch_settings_and_every_reference_is_checked():
    named = kernels.backends("cpu", torch.float32)
    for path in Path(kernels.__file__).parent.glob("[a-z]*.py"):
        members = vars(import_module(f"antiphon.kernels.{path.stem}"))
        assert all(isinstance(members[name], tuning.Tuned) for name in launched_in(path))
        assert all(name in named for name in members if f"{name}_reference" in members)


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.full), 89, 90, 100], ids="sm_{}".format)
def test_the_first_and_last_launch_of_every_kernel_compile_and_fit(architecture):
    with launch_log.with_card(architecture) as card:
        run_the_sample(card)
        launches = list(card.launches.values())
        first, last = ({launch.name: launch for launch in order} for order in (reversed(launches), launches))
        wanted = launched_in(*FILES) | launch_log.PAGED_ATTENTION
        assert all(architecture < 89 and "fp8" in name for name in wanted - set(first)), wanted - set(first)
        assert_no_faults([*first.values(), *last.values()])


@pytest.mark.parametrize("setting", [("cascade", "bfloat16", "int8"), SAMPLE[0]], ids=lambda setting: setting[0])
def test_a_call_compiles_nothing(setting):
    with launch_log.with_card(90) as card:
        card.load(*setting, sessions=16)
        card.warm_up(card.model.stages)
        assert_none_compiles_in_a_call(card, card.model.stages)


@pytest.mark.full
@both_cards
@pytest.mark.parametrize(("model", "precision", "kv_cache"), EVERY_SETTING, ids=str)
def test_every_launch_compiles_at_start_up_and_fits(architecture, model, precision, kv_cache):
    with launch_log.with_card(architecture) as card:
        card.load(model, precision, kv_cache, MOST_SESSIONS)
        # The codec is slow to run here, and is the same with any pages and in fp8.
        stages = [stage for stage in card.model.stages if not (kv_cache and stage.name.startswith("token2wav"))]
        card.warm_up(stages)
        assert_none_compiles_in_a_call(card, stages)
        assert_no_faults(card.launches.values(), KNOWN_SPILLS.get((architecture, model, kv_cache)))


@pytest.mark.full
@pytest.mark.parametrize("architecture", [80, 89], ids="sm_{}".format)
@pytest.mark.parametrize("model", [*MODELS, "piper high"])
def test_every_launch_compiles_and_fits_on_the_smaller_cards(architecture, model):
    """With the settings that make a model fit there."""
    narrow = model in MODELS and model not in PAGELESS
    with launch_log.with_card(architecture) as card:
        card.load(model, "fp8" if narrow and architecture >= 89 else "bfloat16", "int8" if narrow else None, 16)
        card.warm_up(card.model.stages)
        spills = architecture == 89 and model in ("easymagpie", "voicechat")  # as in KNOWN_SPILLS
        assert_no_faults(card.launches.values(), "kernel_unified_attention" if spills else None)


@pytest.mark.full
@both_cards
def test_every_other_candidate_fits(architecture):
    """At the first and the last shape at which the sample launches each kernel."""
    with launch_log.with_card(architecture) as card:
        run_the_sample(card)
        tried = [
            (launch, each) for made in card.tunable.values() for launch, row in (made[0], made[-1]) for each in row
        ]
        faults = [fault for launch, settings in tried for fault in launch.faults(**settings)]
    assert not faults, "\n".join(faults)


@triton_api.jit()
def _shares(x_ptr: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + column, column < length, 0.0)
    tl.store(x_ptr + column, x / tl.sum(x), column < length)


def test_a_spill_and_a_new_specialisation_are_seen():
    with launch_log.with_card(90) as card:
        x = torch.empty(2**14, device="meta")
        for length in (32, 64, 33):
            _shares[(1,)](x, length, 2**14, num_warps=16)
        launch, _ = card.launches.values()
        assert not launch.faults()
        assert "spills" in launch.faults(num_warps=1)[0]


def test_heads_of_72_that_are_not_padded_are_seen_to_load_bytes():
    with launch_log.with_card(90) as card, torch.device("meta"):
        keys, whole = torch.empty(9, 16, 4, 72, dtype=torch.float8_e4m3fn), torch.empty(2, 4, dtype=torch.int32)
        layout = kernels.PageLayout(whole, whole[0, :2], whole[0, :3], (2, 2))
        kernels.paged_attention(torch.empty(4, 4, 72, dtype=torch.bfloat16), kernels.Pages(keys, keys, 72), layout)
        (launch,) = card.launches.values()
        assert any("loads a byte at a time" in fault for fault in launch.faults())
