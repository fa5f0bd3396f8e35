"""The messages for a GPU that cannot be used. The driver and the GPU are simulated."""

import re

import pytest
import torch

from serve_app import LLM
from serve_app.cluster.preflight import check_start
from serve_app.errors import SettingsError
from serve_app.model.machine import nvidia
from serve_app.settings.engine import EngineSettings

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that fails")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def install(driver=None, on_the_bus=True):
        smi = tmp_path / "nvidia-smi"
        smi.write_text(f"#!/bin/sh\necho 'Tesla V100, {driver}'" if driver else "#!/bin/sh\nexit 9")
        smi.chmod(0o755)
        (slot := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
        (slot / "vendor").write_text("0x10de\n" if on_the_bus else "0x8086\n")
        (slot / "class").write_text("0x030200\n")

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia, "_PCI_DEVICES", tmp_path / "bus")
    return install


@pytest.mark.parametrize(
    ("cuda", "driver", "error", "advice"),
    [
        (None, "580.1", "not compiled", "is a CPU build"),
        ("13.0", None, "Found no NVIDIA driver", "no NVIDIA driver answers"),
        ("13.0", "570.86.15", "too old", "570.86.15, and .* needs 580 or later; .*CUDA 12 build"),
        ("12.6", "470.1", "too old", "needs 525 or later; update the driver$"),
        (
            "13.0",
            "580.1",
            "no kernel image is available",
            r"V100 \(sm_70\), .*sm_75.*CUDA 12 build",
        ),
        ("13.0", "580.1", "device is busy", "fails on the Tesla V100: device is busy$"),
    ],
)
def test_each_cause_is_named(machine, monkeypatch, cuda, driver, error, advice):
    def ones(*_, **__):
        raise RuntimeError(f"{error}\nFor debugging consider")

    machine(driver)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    assert re.search(advice, nvidia.gpu_fault())


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [LLM, lambda: check_start(EngineSettings())], ids=["LLM", "serve"]
)
def test_the_cpus_default_model_does_not_stand_in_for_the_gpus(machine, start):
    machine("535.54")
    with pytest.raises(SettingsError, match=r"GPU cannot be used: .*(CPU build|580).*device=cpu"):
        start()


@pytest.mark.parametrize(("driver", "model"), [("535.54", "mine"), (None, None)])
def test_falling_back_to_the_cpu_says_why(machine, caplog, driver, model):
    machine(driver)
    assert not nvidia.use_gpu(EngineSettings(model=model))
    assert "Running on the CPU, because" in caplog.text


def test_nothing_is_said_of_a_gpu_that_is_absent_hidden_or_unwanted(machine, monkeypatch, caplog):
    machine(on_the_bus=False)
    assert not nvidia.use_gpu(EngineSettings())
    monkeypatch.setattr(nvidia, "working_driver", lambda: nvidia.Driver("T4", "535.54"))
    assert not nvidia.use_gpu(EngineSettings(device="cpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not nvidia.use_gpu(EngineSettings())
    assert not caplog.text
