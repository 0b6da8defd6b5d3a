"""The portable route's own check, with the CPU in the place of a device that computes wrongly. And lasting tables."""

import sys
import types
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from comfy_nibble.kernels import gpu, lasting, portable, routes
from comfy_nibble.kernels.formats import FORMATS
from comfy_nibble.kernels.gpu import device as devices
from comfy_nibble.kernels.gpu import on_nvrtc, plain, samples
from comfy_nibble.kernels.gpu.programs import Decode

CPU = torch.device("cpu")
META = torch.device("meta")


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setitem(devices.GPUS, CPU, devices.Gpu(CPU, {}, ()))
    return devices.GPUS[CPU]


def spoil(monkeypatch, fault):
    """The fault follows each portable decoding to float16, and so spares the float32 reference."""
    decode_into = portable.decode_into

    def wrongly(weight, out):
        decode_into(weight, out)
        if out.dtype == torch.float16:
            fault(out)

    monkeypatch.setattr(portable, "decode_into", wrongly)


def lacks_an_operation(out):
    raise NotImplementedError("aten::bitwise_right_shift is not implemented for this device")


FAULTS = {
    "signs": lambda out: out.abs_(),
    "tiny scales": lambda out: out.masked_fill_(out.abs() < 2**-14, 0),
    "nan": lambda out: out[::2].fill_(torch.nan),
    "error": lacks_an_operation,
}


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_other_devices_take_the_checked_route(kind):
    assert routes.backend(torch.device(kind, 0)) is plain


@pytest.mark.parametrize("backend", [plain, gpu], ids=["other", "without a compiler"])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_device_that_decodes_wrongly_gets_its_weights_from_the_cpu(backend, fault, monkeypatch, caplog):
    weight = samples.weight(FORMATS["Q4_0"], 8, 256)
    x = samples.normal(torch.float16, 9, 256)
    expected = torch.nn.functional.linear(x, portable.decoded(weight, torch.float16))
    spoil(monkeypatch, fault)
    for _ in range(2):
        assert torch.equal(backend.linear(x, weight, None, False), expected)
    (line,) = caplog.messages
    assert "decoding Q4_0 to torch.float16" in line


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_sound_device_passes_for_every_format_and_is_checked_once(card, dtype, monkeypatch):
    for _ in range(2):
        for fmt in FORMATS.values():
            assert plain.decoder_for(card, fmt, dtype == torch.float16, dtype), card.failures
        monkeypatch.setattr(card, "prove", None)


class Uploads(TorchFunctionMode):
    """Notes for each tensor that reaches the meta device whether the host's recording was paused."""

    def __init__(self):
        super().__init__()
        self.is_paused = False
        self.were_paused = []

    @contextmanager
    def pause(self):
        self.is_paused = True
        yield
        self.is_paused = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.Tensor.to) and result.is_meta:
            self.were_paused.append(self.is_paused)
        return result


def test_tables_are_allocated_outside_the_hosts_recording(monkeypatch):
    uploads = Uploads()
    monkeypatch.setitem(
        sys.modules, "comfy_kitchen.allocation", types.SimpleNamespace(allocation_context=uploads.pause)
    )
    monkeypatch.setattr(portable, "_constants", {})
    monkeypatch.setattr(Decode, "check", lambda *_: None)  # the meta device has no values
    weight = samples.moved(samples.weight(FORMATS["IQ2_XS"], 1, 256), META)
    card = devices.Gpu(META, {"NVRTC": (on_nvrtc.CudaCode, lambda code, device: None)}, ())
    with uploads:
        assert card.kernel(Decode, weight.format, False, torch.float32, 4)
        portable.decoded(weight)
    constants = [constant for constant in portable._constants.values() if constant.is_meta]
    assert constants
    assert uploads.were_paused == [True] * (1 + len(constants))


def test_the_installed_kitchen_gives_a_context_or_needs_none():
    with lasting.allocation(META):
        assert torch.ones(1, device=META).is_meta
