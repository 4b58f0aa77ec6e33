import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as ct
from tilewright.backends import cuda, tileir
from tilewright.backends.cuda import driver
from tilewright.core import settings
from tilewright.core.target import Target
from tilewright.runtime import choice, pipeline, probes
from tilewright.runtime.arguments import bind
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
        monkeypatch.setattr("tilewright.backends.cuda.nvrtc.capabilities", lambda: {75, 80, 90, 100, 103, 120})
        monkeypatch.setattr(cuda, "fingerprint", fingerprint_of("nvrtc"))
        monkeypatch.setattr(tileir, "fingerprint", fingerprint_of("tileiras"))
        monkeypatch.setattr(probes, "_is_installed", installed.__contains__)
        return choose

    def forget():
        probes.obstacle.cache_clear()
        for cached in choice.best_for, choice._for_code_path, choice._warn_once:
            cached.cache_clear()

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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("capability", [100, 103])
def test_data_centre_blackwell_prefers_tileir_unless_told_otherwise(machine, capability, monkeypatch):
    choose = machine(capability)
    assert choose() == ("tileir", f"sm_{capability}")
    assert choice.choose(GPU, True, settings.current()).backend.fallback.name == "cuda"
    with ct.backend("tileir"):
        assert choice.choose(GPU, True, settings.current()).backend.fallback is None
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_80")
    assert choose() == ("cuda", "sm_80")


def test_data_centre_blackwell_without_tileiras_says_once_what_is_lost(machine):
    choose = machine(100, installed=("nvrtc",))
    with ct.backend("cuda"), warnings.catch_warnings(action="error"):
        assert choose() == ("cuda", "sm_100")
    with pytest.warns(RuntimeWarning, match="a third of this GPU's speed.*pip install tileiras") as caught:
        assert choose() == choose() == choose(Device("cuda", 1)) == ("cuda", "sm_100")
    assert len(caught) == 1


def refuse(*args):
    raise ct.TileUnsupportedFeatureError("it has no such operation")


def crash(*args):
    raise ct.TileCompilerExecutionError("tileiras failed with status -11")


def hang(*args):
    while True:
        time.sleep(0.01)


@pytest.mark.parametrize(("fault", "reason"), [(refuse, "no such"), (crash, "status -11"), (hang, "not finished")])
def test_a_kernel_that_tileir_cannot_take_falls_back_to_ours(fault, reason, monkeypatch):
    @ct.kernel
    def square(x):
        tile = ct.load(x, (0, 0), (16, 16))
        ct.store(x, (0, 0), tile @ tile)

    monkeypatch.setattr(tileir, "fingerprint", lambda: "tileiras")
    monkeypatch.setattr(tileir, "build", fault)
    monkeypatch.setattr(pipeline, "_FALLBACK_SECONDS", 0.2 if fault is hang else 60)
    specs = bind(square, (np.ones((16, 16), np.float16),)).specs
    with pytest.warns(RuntimeWarning, match=f"square runs on the cuda back end, not on tileir: .*{reason}"):
        compiled = pipeline.compiled(square, specs, choice.TILEIR_OR_OURS, Target(100), settings.current())
    assert type(compiled.executable) is cuda.Executable
    assert b"mma.sync" in compiled.executable.binary.ptx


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
