"""What each narrower precision costs, on trained weights: for cascade's thinker, and for Mimi and Piper.

The thinker reads one conversation, and each position's prediction is compared with float32's. On a CPU, a card's
settings run as the torch references, which round as its kernels do.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from antiphon.engine.startup import set_cuda_arithmetic
from antiphon.kernels.linear import int8_available
from antiphon.model_defs.base.memory import KvCache, Memory
from antiphon.model_defs.base.model import Precision, computing_on
from antiphon.model_defs.cascade.model import PARTS
from antiphon.model_defs.loading.checkpoint import Checkpoint
from antiphon.model_defs.loading.weights import Weights, checkpoint_loaders
from antiphon.model_defs.networks.llama import Llama, LlamaConfig
from antiphon.model_defs.text.chat_format import ChatFormat, Message
from antiphon.profiling.benchmarks.codec_precision import codec_decibels
from antiphon.profiling.tables import Row

Setting = tuple[Precision, KvCache | None]

SETTINGS: list[Setting] = [
    *((Precision.FLOAT32, pages) for pages in (KvCache.INT8, KvCache.FP8, KvCache.INT4)),
    (Precision.INT8, None),
    (Precision.BFLOAT16, None),
    (Precision.BFLOAT16, KvCache.INT8),
    *((Precision.FP8, pages) for pages in (None, KvCache.INT8, KvCache.INT4)),
]
TURNS = (
    "I have just moved to a flat with a small balcony that faces east. Could I grow anything to eat out there?",
    "Yes, quite a lot. A balcony that faces east gets gentle sun in the morning and shade in the afternoon, which "
    "suits leaves better than fruit. Lettuce, spinach, rocket, parsley, chives and mint will all do well. Tomatoes "
    "want six hours of sun or more, so choose a small cherry variety and give it the brightest corner. Use pots at "
    "least twenty centimetres deep, with holes in the bottom, and fill them with fresh compost, not garden soil.",
    "I travel for work, usually from Tuesday to Thursday. Will everything die while I am away?",
    "Three days is manageable for most of the year. Large pots dry out more slowly than small ones, and plastic holds "
    "water longer than clay. Water thoroughly on Monday night, stand the pots in shallow trays, and push them "
    "together against the wall, out of the wind. In July and August, a strip of cloth that runs from a bucket into "
    "each pot will keep the compost damp. If a heat wave is forecast, ask a neighbour to look in on Wednesday.",
    "That sounds easy enough. On another subject, my train leaves at 7:42 and the journey takes two hours and "
    "thirty-five minutes. My meeting starts at half past ten, a quarter of an hour's walk from the station. Is that "
    "cutting it too fine?",
    "I am afraid it is. The train arrives at 10:17, and the walk brings you to 10:32, so you would be two minutes "
    "late even if nothing went wrong. A taxi might save ten minutes, but any delay would use that up. I would take an "
    "earlier train, or write today and ask whether the meeting could begin at eleven.",
    "Fine, I will move it. My niece asked me yesterday why the sea is salty when rivers are not, and I had no idea "
    "what to tell her. She is seven.",
    "Tell her that rivers are salty too, but so faintly that nobody can taste it. Rain washes tiny amounts of salt "
    "out of the rocks, and the rivers carry it down to the sea. When the sun warms the sea, the water rises to make "
    "clouds and leaves the salt behind. That has gone on for many millions of years, so the salt has piled up. You "
    "could show her by leaving a saucer of salty water on a sunny windowsill for a few days.",
    "She will love that. Before I go, remind me which plants you suggested, and which day my neighbour should come.",
    "I suggested lettuce, spinach, rocket, parsley, chives and mint, and a cherry tomato for the brightest corner. "
    "Your neighbour should come on Wednesday, but only in very hot weather. Have a good trip.",
)


def run(device: torch.device) -> list[Row]:
    if device.type == "cuda":
        set_cuda_arithmetic()
    int8 = device.type == "cpu" and int8_available()
    rows = thinker_rows(device, [setting for setting in SETTINGS if int8 or setting[0] is not Precision.INT8])
    return rows + [{"codec": name, "float16 against float32, dB": dB} for name, dB in codec_decibels(device).items()]


def thinker_rows(device: torch.device, settings: Sequence[Setting], source: str = PARTS["thinker"]) -> list[Row]:
    """The thinker's error under each setting. `KL` is from float32, in nats a token."""
    checkpoint, rows = Checkpoint(source), []
    turns = [Message("assistant" if index % 2 else "user", text) for index, text in enumerate(TURNS)]
    tokens = torch.tensor(ChatFormat.load(checkpoint).encode(turns), device=device)
    with computing_on(device):
        exact = _predictions(checkpoint, tokens, Precision.FLOAT32, None)
        for precision, pages in settings:
            rounded = _predictions(checkpoint, tokens, precision, pages)
            rows.append(
                {
                    "precision": str(precision),
                    "kv_cache": str(pages or "none"),
                    "tokens": len(tokens),
                    "KL": float((exact.exp() * (exact - rounded)).sum(1).mean()),
                    "same top token, %": 100 * float((exact.argmax(1) == rounded.argmax(1)).float().mean()),
                }
            )
    return rows


def _predictions(checkpoint: Checkpoint, tokens: Tensor, precision: Precision, pages: KvCache | None) -> Tensor:
    """Log-probabilities after each token. Every key and value is read back from the pages, as in a call."""
    config, memory = LlamaConfig.from_json(checkpoint.json("config.json")), Memory(1, tokens.device, kv_cache=pages)
    weights = Weights(checkpoint.source, checkpoint_loaders(checkpoint), tokens.device, precision)
    weights.least_fp8 = 0  # this small model stands in for large ones, in which every matrix of a layer is in fp8
    kv = config.cache(memory, "thinker's cache", len(tokens), precision.dtype)
    llama = Llama.load(config, weights / "model", kv)
    memory.allocate_pages()
    kv.table[1] = torch.arange(1, kv.session_pages + 1)
    table = weights.get("model.embed_tokens.weight", config.vocabulary, config.width)
    hidden = llama(table[tokens], kv.append(tokens.new_ones(1), (len(tokens),)))
    head = weights.linear(table if config.tied else weights.get("lm_head.weight", *table.shape))
    return head(hidden).float().log_softmax(1)
