from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as ct
from tilewright.backends import cuda, tileir
from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.runtime import choice, probes
from tilewright.runtime.buffers import HOST, Device

GPU = Device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine with one GPU, and gives the back end and target for arrays on a device."""

    def describe(capability=90, cuda_version=13, installed=("nvrtc", "tileiras", "triton", "torch", "llvmlite")):
        def fingerprint_of(name):
            def fingerprint():
                if name not in installed:
                    raise ct.TileUnsupportedFeatureError(f"pip install {name}")

            return fingerprint

        def device(ordinal=0):
            if not cuda_version:
                raise driver.DriverError("pip install bindings")
            return driver.Device(ordinal, "A GPU", Target(capability), 1)

        def choose(where=GPU):
            chosen = choice.choose(where, True, settings.current())
            return chosen.backend.name, chosen.target.name

        monkeypatch.setattr(driver, "device", device)
        monkeypatch.setattr(driver, "available", lambda: bool(cuda_version))
        monkeypatch.setattr(driver, "version", lambda: (cuda_version, 0))
        monkeypatch.setattr(driver, "api", lambda: SimpleNamespace(CUDA_VERSION=13000))
        monkeypatch.setattr("tilewright.backends.cuda.nvrtc.capabilities", lambda: {75, 80, 90, 100, 120})
        monkeypatch.setattr(cuda, "fingerprint", fingerprint_of("nvrtc"))
        monkeypatch.setattr(tileir, "fingerprint", fingerprint_of("tileiras"))
        monkeypatch.setattr(probes, "_is_installed", installed.__contains__)
        return choose

    def forget():
        probes.obstacle.cache_clear()
        choice.best_for.cache_clear()

    for name in ("TILEWRIGHT_BACKEND", "TILEWRIGHT_ARCH", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    forget()
    yield describe
    forget()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("capability", [75, 90, 120])
def test_our_own_back_ends_come_first(machine, capability):
    choose = machine(capability)
    assert (choose(), choose(HOST)[0]) == (("cuda", f"sm_{capability}"), "cpu")


@pytest.mark.parametrize(
    ("facts", "expected", "reason"),
    [
        ({"installed": ("tileiras", "triton", "torch")}, ("tileir", "sm_90"), "not cuda: pip install nvrtc"),
        ({"installed": ("triton", "torch")}, ("triton", "sm_90"), "not tileir: pip install tileiras"),
        ({"capability": 130}, ("tileir", "sm_130"), "no code for sm_130"),
        ({"capability": 70}, ("triton", "sm_80"), "needs sm_75"),
        ({"cuda_version": 12}, ("triton", "sm_90"), r"newer than the NVIDIA driver.*\[cu12\]"),
        ({"cuda_version": None}, ("triton", "sm_80"), "pip install bindings"),
    ],
)
def test_falling_back_says_why_and_only_once(machine, facts, expected, reason):
    choose = machine(**facts)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert choose() == choose() == expected
    assert len(caught) == 1


def test_work_for_a_gpu_never_falls_back_to_the_cpu(machine):
    with pytest.raises(ct.TileUnsupportedFeatureError, match=r"(?s)not cuda: .*not tileir: .*not triton: "):
        machine(installed=("llvmlite",))()


def test_without_llvm_the_interpreter_runs(machine):
    with pytest.warns(RuntimeWarning, match="pip install llvmlite"):
        assert machine(installed=())(HOST)[0] == "interp"


@pytest.mark.parametrize("kind", ["rocm", "xpu"])
def test_other_gpus_go_to_triton_alone(machine, kind):
    choose = machine(cuda_version=None)
    assert choose(Device(kind, 1))[0] == "triton"
    with ct.backend("interp"), pytest.raises(ct.TileUnsupportedFeatureError, match=f"{kind}:1; triton can"):
        choose(Device(kind, 1))
    with pytest.raises(ct.TileUnsupportedFeatureError, match="no back end takes arrays on mps"):
        choose(Device("mps"))


def test_a_named_back_end_outranks_the_environment_which_outranks_the_probes(machine, monkeypatch):
    choose = machine()
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "check")
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_80")
    with ct.backend("tileir"):
        assert choose() == ("tileir", "sm_80")
    assert choose() == ("check", "sm_80")
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "fpga")
    with pytest.raises(ValueError, match="choose from interp"):
        choose()


def test_a_gpu_back_end_refuses_host_arrays():
    with ct.backend("cuda"), pytest.raises(ValueError, match="needs arrays on a GPU"):
        ct.launch(None, (1,), ct.kernel(lambda x: None), (np.ones(4),))


def test_a_misspelt_optimisation_draws_a_warning(monkeypatch):
    @ct.kernel
    def nothing():
        pass

    monkeypatch.setenv("TILEWRIGHT_DISABLE", "tma,fold,fastpath,wgma")
    with ct.backend("interp"), pytest.warns(RuntimeWarning, match="names wgma, but .* wgmma"):
        ct.launch(None, (1,), nothing, ())
