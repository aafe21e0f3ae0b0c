import pytest
import torch

from antiphon.kernels import PageLayout, backends


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where Triton runs. Fails where it does not, or the test would compare torch with torch."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backend = backends(device, torch.float32)["sample"]
    assert backend.startswith("triton"), f"the back end is {backend}: set TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=''"
    return device


@pytest.fixture(params=["float32", "half"])
def dtype(request, device):
    """The interpreter's bfloat16 truncates where a GPU rounds, and its products are wrong, so float16 stands in."""
    if request.param == "float32":
        return torch.float32
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@pytest.fixture
def paged():
    """Builds (q, k_pages, v_pages, layout) for rows of (queries, keys), on shuffled pages full of other data."""

    def build(rows, heads, kv_heads, dim, device="cpu", dtype=torch.float32, page_size=16):
        queries, lengths = zip(*rows, strict=True)
        width = -(-max(lengths) // page_size)
        table = torch.randperm(len(rows) * width).view(len(rows), width) + 1
        table[torch.arange(width) * page_size >= torch.tensor(lengths)[:, None]] = 0
        k_pages, v_pages = torch.randn(2, table.numel() + 1, page_size, kv_heads, dim).to(device, dtype)
        parts = (table, torch.tensor(lengths), torch.tensor((0, *queries)).cumsum(0))
        layout = PageLayout(*(part.to(device, torch.int32) for part in parts), queries)
        return torch.randn(sum(queries), heads, dim).to(device, dtype), k_pages, v_pages, layout

    return build
