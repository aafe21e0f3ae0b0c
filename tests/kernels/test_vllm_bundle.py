import zipfile

import pytest

from antiphon.profiling.gpu_check.vllm_bundle import FILES, pinned_requirement, unpack

KEPT = {
    *FILES,
    "vllm/platforms/cuda.py",
    "vllm-1.0.dist-info/METADATA",
    "vllm-1.0.dist-info/licenses/LICENSE",
}


@pytest.fixture
def wheel(tmp_path):
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as archive:
        for name in (*KEPT, "vllm/_C.abi3.so", "vllm/config.py", "vllm-1.0.dist-info/RECORD"):
            archive.writestr(name, "")
    return tmp_path / "vllm.whl"


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_replaces_an_older_bundle_with_the_listed_files(wheel, tmp_path):
    dest = tmp_path / "build" / "vllm"
    unpack(wheel, dest)
    (dest / "vllm" / "stale.py").touch()
    unpack(wheel, dest)
    assert files(dest) == KEPT
    assert list(dest.parent.iterdir()) == [dest]


def test_leaves_another_folder_alone(wheel, tmp_path):
    with pytest.raises(SystemExit, match="other than a vLLM bundle"):
        unpack(wheel, tmp_path)
    assert files(tmp_path) == {"vllm.whl"}


def test_a_wheel_that_lacks_a_listed_file_is_refused(tmp_path):
    zipfile.ZipFile(tmp_path / "vllm.whl", "w").close()
    with pytest.raises(SystemExit, match=r"lacks .*int4_per_token_head"):
        unpack(tmp_path / "vllm.whl", tmp_path / "bundle")
    assert files(tmp_path) == {"vllm.whl"}


def test_finds_the_pin(request):
    assert pinned_requirement(request.config.rootpath / "pyproject.toml").startswith("vllm==")
