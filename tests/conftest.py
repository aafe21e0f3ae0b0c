import os
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "build" / "vllm"))  # vLLM's Python files, where the package itself is not installed

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_addoption(parser):
    parser.addoption("--backwards", action="store_true", help="Triton's interpreter runs each grid from its end")
    parser.addoption("--model", help="the one model for the conformance suite, such as package.module:Class")


def pytest_configure(config):
    if not torch.cuda.is_available():  # otherwise vLLM, finding no driver, puts placeholders in place of its kernels
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if INTERPRETED:
        import interpreter

        interpreter.compute_narrow_floats_properly()
        if config.option.backwards:
            interpreter.run_programs_backwards(pytest.MonkeyPatch())


def pytest_collection_modifyitems(items):
    """Triton reads TRITON_INTERPRET once, so without a GPU its tests need a process of their own: see the Makefile."""
    if not INTERPRETED and not torch.cuda.is_available():
        for item in items:
            if item.path.name.startswith("test_triton_"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU, or TRITON_INTERPRET=1 as in `make test`"))


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "speech").is_dir():
        pytest.skip("reads public recordings from ../shared, which is absent")
    return folder
