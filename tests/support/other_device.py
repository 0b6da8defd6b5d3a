"""The simulated GPU, as a device type of its own: an operation on its tensors and the CPU's raises, as on a real one.

It takes the portable kernels, and like MPS it can view FP8 but not copy or convert it. Importing this makes it torch's
accelerator for the rest of the process.
"""

import contextlib
from unittest import mock

import comfy.ops
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from comfy_nibble.kernels import routes
from comfy_nibble.tests.support import fake_gpu

_setup_privateuseone_for_python_backend("other")
DEVICE, MEMORY = torch.device("other", 0), 8 << 30
aten = torch.ops.aten


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, local):
        layout = local.shape, local.stride(), local.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=local.dtype, device=DEVICE)
        self.local = local
        return self

    def data_ptr(self):
        return self.local.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, types, args, kwargs or {})


def _local(value):
    if isinstance(value, torch.device):
        return fake_gpu.CPU
    return value.local if isinstance(value, Remote) else value


def _run(func, types, args, kwargs, has_fp8=True):
    if not set(types) <= {Remote, torch.Tensor, torch.nn.Parameter}:
        return NotImplemented
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    targets = [leaf.type == DEVICE.type for leaf in leaves if isinstance(leaf, torch.device)]
    remote = {isinstance(tensor, Remote) for tensor in tensors}
    if not any((*remote, *targets)):
        return func(*args, **kwargs)
    if func is aten._has_compatible_shallow_copy_type.default:
        return False
    if func.overloadpacket in (aten.to, aten.type_as):
        with Rules(has_fp8):
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    may_mix = func is aten.copy_.default or (func is aten.index.Tensor and isinstance(args[0], Remote))
    if True in remote and not may_mix and any(t.ndim and not isinstance(t, Remote) for t in tensors):
        raise RuntimeError(f"{func} got tensors on two devices")
    if not (has_fp8 or func.is_view) and any(t.dtype == torch.float8_e4m3fn for t in tensors):
        raise TypeError(f"{func} got FP8, which this device lacks")
    result = func(*tree_map(_local, args), **tree_map(_local, kwargs))
    given = {id(_local(tensor)): tensor for tensor in tensors}
    return tree_map_only(
        torch.Tensor, lambda t: given[id(t)] if id(t) in given else Remote(t) if all(targets) else t, result
    )


class Rules(TorchDispatchMode):
    def __init__(self, has_fp8):
        super().__init__()
        self.has_fp8 = has_fp8

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, types, args, kwargs or {}, self.has_fp8)


@contextlib.contextmanager
def device(mode, size, has_fp8=True):
    """One of `fake_gpu.MODES`."""
    tensor, at_address, cast = torch.tensor, fake_gpu._tensor, comfy.ops.cast_bias_weight

    def free_memory(device=None, torch_free_too=False):
        return (MEMORY, MEMORY) if torch_free_too else MEMORY

    replaced = {
        "torch.tensor": lambda data, device=None, **options: tensor(data, **options).to(device),  # it skips modes
        "comfy.model_management.get_free_memory": free_memory,
        "comfy.model_management.get_total_memory": free_memory,
        "comfy_nibble.kernels.routes._ORDINARY": (*routes._ORDINARY, Remote),
        "comfy_nibble.tests.support.fake_gpu.GPU": DEVICE,
        "comfy_nibble.tests.support.fake_gpu._tensor": lambda *place: Remote(at_address(*place)),
    }
    with contextlib.ExitStack() as stack:
        for target, value in replaced.items():
            stack.enter_context(mock.patch(target, value))
        with Rules(has_fp8), fake_gpu.MODES[mode](size), mock.patch("comfy.ops.cast_bias_weight", cast):
            yield
