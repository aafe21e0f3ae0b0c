import pytest
import torch

from antiphon.kernels import PageLayout, Pages, backends
from antiphon.kernels.pages import page_elements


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


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request, device):
    return getattr(torch, request.param)


@pytest.fixture
def noisy_pages():
    """Builds pages of the `kind`, and the keys and values [2, cells, heads, dim] that were written to them."""

    def build(count, heads, dim, kind, device="cpu", dtype=torch.float32, page_size=16):
        block = torch.empty(2, count, page_elements(page_size, heads, dim, kind), dtype=kind, device=device)
        pages, cells = Pages.within(block, page_size, heads, dim), count * page_size
        written = (torch.randn(2, cells, heads, dim) * (0.5 + torch.rand(2, cells, heads, 1))).to(device, dtype)
        pages.write(torch.arange(cells, device=device), *written)
        return pages, written

    return build


@pytest.fixture
def paged(noisy_pages):
    """Builds (q, pages, layout) for rows of (queries, keys), on shuffled pages full of other data."""

    def build(rows, heads, kv_heads, dim, device="cpu", dtype=torch.float32, kind=None):
        queries, lengths = zip(*rows, strict=True)
        width = -(-max(lengths) // 16)
        table = torch.randperm(len(rows) * width).view(len(rows), width) + 1
        table[torch.arange(width) * 16 >= torch.tensor(lengths)[:, None]] = 0
        pages, _ = noisy_pages(table.numel() + 1, kv_heads, dim, kind or dtype, device, dtype)
        parts = (table, torch.tensor(lengths), torch.tensor((0, *queries)).cumsum(0))
        layout = PageLayout(*(part.to(device, torch.int32) for part in parts), queries)
        return pages.turn(torch.randn(sum(queries), heads, dim).to(device, dtype)), pages, layout

    return build
