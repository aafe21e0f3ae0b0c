import torch

from antiphon.kernels import Pages, rms_norm, rope_write
from antiphon.kernels.codebook import codebook_sum, nearest_codes, pack_codebooks
from antiphon.kernels.pages import FP8
from antiphon.model_defs.memory import Memory
from antiphon.model_defs.model import Precision
from antiphon.model_defs.voicechat.config import RELEASED_PERCEPTION
from antiphon.model_defs.voicechat.perception import FRAME_SAMPLES, Perception
from antiphon.model_defs.weights import Weights

from . import empty

KERNELS = ["conformer"]


def run(rows):
    """VoiceChat's perception, and the shapes that its talker brings to the shared kernels."""
    meta, slots = torch.device("meta"), empty(rows, dtype=torch.int64)
    for precision in (Precision.BFLOAT16, Precision.FLOAT32):
        perception = Perception(RELEASED_PERCEPTION, Weights("random", None, meta, precision), Memory(2, meta), 4480)
        perception(slots, empty(rows, FRAME_SAMPLES))

    x, qkv = (empty(rows, width, dtype=torch.bfloat16) for width in (1152, 3 * 1152))
    rms_norm(x, empty(1152), 1e-6, x)
    for dtype in (torch.bfloat16, FP8):
        pages = empty(4, 16, 16, 80, dtype=dtype)
        rope_write(
            qkv, slots, Pages(pages, pages, 72), (empty(rows, 72), empty(rows, 72)), (empty(72), empty(72), 1e-6)
        )
    books = pack_codebooks(empty(3, 1024, 512))
    codebook_sum(nearest_codes(empty(rows, 512), books), books.vectors)
