"""Extracts the few files of vLLM that its Triton attention imports. Run this script with the folder to put them in.

With DEST on PYTHONPATH, vLLM's Triton attention runs without vLLM's compiled parts or dependencies. This script needs
only the standard library and pip.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path, PurePosixPath

# Where it finds a card, vLLM loads its CUDA platform, which needs the compiled parts. The Triton kernel does not.
_PLAIN_PLATFORM = "from .interface import UnspecifiedPlatform as CudaPlatform\n"

# For each package, the modules that are kept beside its __init__.py.
_IMPORTED = {
    "": "_version env_override envs logger version",
    "logging_utils": "access_log_filter formatter lazy log_time torch_tensor",
    "platforms": "interface",
    "plugins": "",
    "third_party": "pynvml",
    "triton_utils": "importing tensor_descriptor",
    "utils": "import_utils math_utils platform_utils torch_utils",
    "v1": "kv_cache_interface kv_cache_layout kv_cache_spec_registry",
    "v1/attention": "",
    "v1/attention/backends": "registry",
    "v1/attention/ops": "int4_per_token_head triton_attention_helpers triton_unified_attention",
}
# FlashAttention cannot run without its compiled parts. The tests hold our calls against these files' source.
_READ = {"vllm/vllm_flash_attn/flash_attn_interface.py", "vllm/vllm_flash_attn/cute/interface.py"}
FILES = _READ | {
    PurePosixPath("vllm", package, f"{module}.py").as_posix()
    for package, modules in _IMPORTED.items()
    for module in ("__init__", *modules.split())
}


def pinned_requirement(pyproject: Path) -> str:
    extra: list[str] = tomllib.loads(pyproject.read_text())["project"]["optional-dependencies"]["cuda"]
    for requirement in extra:
        if requirement.startswith("vllm=="):
            return requirement
    raise SystemExit(f"{pyproject} pins no vllm version in its cuda extra")


def unpack(wheel: Path, dest: Path) -> None:
    """Replaces `dest` with the wheel's FILES, its licence and the metadata from which vLLM reads its version.

    `dest` appears whole or not at all.
    """
    if dest.exists() and not _replaceable(dest):
        raise SystemExit(f"{dest} holds something other than a vLLM bundle; name another folder")
    dest.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=dest.parent) as staging, zipfile.ZipFile(wheel) as archive:
        if missing := FILES.difference(archive.namelist()):
            raise SystemExit(f"{wheel.name} lacks {', '.join(sorted(missing))}: update the list in {__file__}")
        archive.extractall(Path(staging, "new"), [name for name in archive.namelist() if _wanted(name)])
        Path(staging, "new", "vllm", "platforms", "cuda.py").write_text(_PLAIN_PLATFORM)
        if dest.exists():
            dest.rename(Path(staging, "old"))
        Path(staging, "new").rename(dest)


def _wanted(name: str) -> bool:
    folder, _, rest = name.partition("/")
    if folder.endswith(".dist-info"):
        return rest == "METADATA" or "LICENSE" in rest
    return name in FILES


def _replaceable(dest: Path) -> bool:
    return dest.is_dir() and all(entry.name == "vllm" or entry.match("vllm-*.dist-info") for entry in dest.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description="Put the pinned vLLM's Triton attention in a folder.")
    parser.add_argument("dest", type=Path)
    dest = parser.parse_args().dest.resolve()
    requirement = pinned_requirement(Path(__file__).resolve().parents[2] / "pyproject.toml")
    with tempfile.TemporaryDirectory() as downloads:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        if subprocess.run([*pip, "--dest", downloads, requirement], check=False).returncode:
            raise SystemExit(f"pip could not download {requirement}")
        unpack(next(Path(downloads).glob("*.whl")), dest)
    print(f"{requirement} is in {dest}")


if __name__ == "__main__":
    main()
