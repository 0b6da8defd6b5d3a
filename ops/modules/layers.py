"""The `operations` that ComfyUI builds a model from. Weights start on `meta`, so building reserves no memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.cli_args import PerformanceFeature, args
from torch import Tensor

from comfy_nibble.kernels import routes
from comfy_nibble.kernels.formats import PLAIN
from comfy_nibble.ops import arranged, ggml, weights
from comfy_nibble.ops.modules.calls import reads_weight
from comfy_nibble.ops.modules.packed_layer import Stored, functions
from comfy_nibble.ops.patches import branches
from comfy_nibble.ops.weights import parameter

Mixed: Any = comfy.ops.mixed_precision_ops({}, torch.float32)

POSITIONS = 4096  # a table of no more rows holds positions or markers, and models read its `.weight` directly


def emulated_formats(device: torch.device) -> set[str]:
    """ComfyUI's own formats that the device has no matmul for."""
    if hasattr(comfy.ops, "get_disabled_quant_formats"):
        return set(comfy.ops.get_disabled_quant_formats(device))
    host = comfy.model_management
    tests = {"nvfp4": host.supports_nvfp4_compute, "mxfp8": host.supports_mxfp8_compute}
    tests |= dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), host.supports_fp8_compute)
    return {name for name, supported in tests.items() if not supported(device)}


class Matrices(Stored):
    """Linear and MoEExperts, which ComfyUI builds in one dtype for the whole model and with no weight."""

    fast = False
    _full_precision_mm: bool

    def build(self, shape: tuple[int, ...], bias: bool, dtype: torch.dtype | None) -> None:
        self.factory_kwargs = {"device": None, "dtype": self.layer_dtype(dtype)}
        self.weight = parameter(torch.empty(shape, dtype=self.layer_dtype(dtype), device="meta"))
        self.bias = parameter(self.weight.new_empty(shape[:-1])) if bias else None

    def _load_native(self, *args: Any) -> None:
        self._disabled_formats = emulated_formats(comfy.model_management.get_torch_device())
        super()._load_native(*args)


class Linear(Matrices, torch.nn.Linear, Mixed.Linear):
    native = Mixed.Linear
    takes_branches = True

    def __init__(self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None):
        Mixed.Linear.__init__(self, in_features, out_features, False)
        self.build((out_features, in_features), bias, dtype)

    def reset_parameters(self) -> None:
        return None

    def runs_natively(self, weight: Any) -> bool:
        layout = getattr(weight, "_layout_cls", ggml.LAYOUT)
        if layout in (ggml.LAYOUT, arranged.LAYOUT):
            return False
        decodes = self._full_precision_mm or getattr(self, "comfy_force_cast_weights", False)
        return not (decodes and layout.startswith("TensorCoreFP8"))

    def use_fp8_matmul(self) -> None:
        """What `--fast fp8_matrix_mult` does to an unscaled FP8 weight in ComfyUI's own loader."""
        codes = weights.numbers(self.weight)
        if (
            codes is not None
            and codes.dtype == torch.float8_e4m3fn
            and PerformanceFeature.Fp8MatrixMultiplication in args.fast
            and "float8_e4m3fn" not in emulated_formats(comfy.model_management.get_torch_device())
        ):
            marker = weights.marker_tensor({"format": "float8_e4m3fn"})
            self.load_state_dict({"weight": codes, "weight_scale": torch.ones(()), "comfy_quant": marker}, False)

    @reads_weight
    def forward(self, x: Tensor) -> Tensor:
        comfy.ops.run_every_op()
        weight = self._parameters["weight"]
        assert weight is not None
        if self.weight_function and self.must_merge():
            return self._merged(x)
        if self.runs_natively(weight):
            return branches.added(self._native(x), self._smoothed(x) if self.branches else x, self.branches)
        if (not self.streamed and weight.device == x.device) or (torch.compiler.is_compiling() and self.is_stored):
            return branches.multiply(x, weight, self.patched_bias(x), self.fast, self.branches)
        with self.fetched(x) as (weight, bias):
            return branches.multiply(x, weight, bias, self.fast, self.branches)

    def _smoothed(self, x: Tensor) -> Tensor:
        scale = self._parameters.get("pre_quant_scale")
        return x if scale is None else x * scale.to(x)

    def _merged(self, x: Tensor) -> Tensor:
        weight, bias, token = comfy.ops.cast_bias_weight(self, x, offloadable=True)
        try:
            return routes.dense_linear(self._smoothed(x), weight, bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, token)

    def _native(self, x: Tensor) -> Tensor:
        if self.streamed and x.requires_grad:  # ComfyUI's route would keep its buffer for the backward pass
            with self.fetched(x) as (weight, bias):
                return weights.multiply(self._smoothed(x), weight, bias, False)
        if not self.weight_function and not self.bias_function:
            unpatched: Tensor = Mixed.Linear.forward(self, x)
            return unpatched
        with functions(self, (), ()):
            y: Tensor = Mixed.Linear.forward(self, x)
        if self.bias_function and self.bias is not None:
            y = y + (self.patched_bias(x) - self.bias.to(x))
        return y.clone() if x.requires_grad else y  # autograd forbids adding in place to its function's view


class MoEExperts(Matrices, Mixed.MoEExperts):
    native = Mixed.MoEExperts
    num_experts: int
    _resident_bank: Any

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        Mixed.MoEExperts.__init__(self, num_experts, in_features, out_features, False)
        self.build((num_experts, out_features, in_features), bias, dtype)

    @contextlib.contextmanager
    def bank_resident(self, x: Tensor) -> Iterator["MoEExperts"]:
        if self.must_merge() or not ggml.is_ggml(arranged.source(self.weight)):
            with super().bank_resident(x):
                yield self
            return
        with self.fetched(x) as self._resident_bank:
            try:
                yield self
            finally:
                self._resident_bank = None

    @reads_weight
    def expert_linear(self, x: Tensor, i: int) -> Tensor:
        with self.bank_resident(x) if self._resident_bank is None else contextlib.nullcontext():
            bank, bias = self._resident_bank
            if not (ggml.is_ggml(bank) or arranged.is_arranged(bank)):
                y: Tensor = super().expert_linear(x, i)
                return y
            return weights.multiply(x, self._expert_qt_from(bank, i), None if bias is None else bias[i], self.fast)

    def _expert_qt_from(self, bank: Any, i: int) -> Any:
        if arranged.is_arranged(bank):
            return arranged.expert(bank, i)
        if not ggml.is_ggml(bank):
            return super()._expert_qt_from(bank, i)
        blocks = ggml.blocks(bank).view(self.num_experts, -1)[i]
        return ggml.from_blocks(blocks, bank._params.qtype, bank.shape[1:], bank.dtype)


class Embedding(Stored, Mixed.Embedding):
    native = Mixed.Embedding
    embedding_dim: int
    takes_branches = True

    def __init__(self, *args: Any, device: Any = None, dtype: Any = None, **kwargs: Any) -> None:
        Mixed.Embedding.__init__(self, *args, device="meta", dtype=self.layer_dtype(dtype), **kwargs)

    def keeps(self, weight: Any) -> bool:
        return len(weight) > POSITIONS and super().keeps(weight)

    @reads_weight
    def forward(self, ids: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        if not self.is_stored or self.must_merge():
            y: Tensor = super().forward(ids, out_dtype=out_dtype or self.weight.dtype)
            return y
        if ggml.is_ggml(self.weight):
            y = self._rows(self.weight, ids, out_dtype or self.weight.dtype)
        elif arranged.is_arranged(self.weight):  # the file lacks the last rows, which are zeros
            table = arranged.source(self.weight)
            y = self._rows(table, ids.clamp(max=len(table) - 1), out_dtype or table.dtype)
            y.masked_fill_(ids[..., None] >= len(table), 0)
        else:
            with functions(self, (), ()):
                y = super().forward(ids, out_dtype=out_dtype)
        for branch in self.branches:
            branch.add_rows(y, ids)
        return y

    def _rows(self, weight: Any, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Only the blocks of these rows travel to the device, and only they are decoded."""
        comfy.ops.run_every_op()
        table, width = ggml.packed(weight), self.embedding_dim
        rows = ids.flatten().to(table.blocks.device)
        if ggml.has_whole_rows(weight):
            blocks = table.blocks.index_select(0, rows).to(ids.device)
            return routes.decode(table._replace(blocks=blocks), dtype).view(*ids.shape, width)
        # The storage has one block a row, and a row of the table starts anywhere in one.
        size = table.format.block_weights
        spanned = torch.arange(width // size + 2, device=rows.device)
        wanted = (rows[:, None] * width // size + spanned).clamp(max=len(table.blocks) - 1)
        blocks = table.blocks.index_select(0, wanted.flatten()).to(ids.device)
        values = routes.decode(table._replace(blocks=blocks), dtype).view(len(rows), len(spanned) * size)
        columns = ids.reshape(-1, 1) * width % size + torch.arange(width, device=ids.device)
        return values.gather(1, columns).view(*ids.shape, width)


class Differentiable(torch.nn.Module):
    """ComfyUI streams a layer through a buffer that it reuses before the backward pass reads the weight again."""

    def forward_comfy_cast_weights(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        cast = super().forward_comfy_cast_weights  # type: ignore[misc]
        if not x.requires_grad or getattr(self, "comfy_patched_weights", False):
            return cast(x, *args, **kwargs)
        with functions(self, [*self.weight_function, Tensor.clone], [*self.bias_function, Tensor.clone]):
            return cast(x, *args, **kwargs)


class Convolution(Differentiable, Stored):
    """ComfyUI's cast brings the packed weight, or decodes it and runs the patches."""

    def __init__(self, *args: Any, device: Any = None, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, device="meta", dtype=self.layer_dtype(dtype), **kwargs)

    @reads_weight
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def _conv_forward(self, x: Tensor, weight: Any, *args: Any, **kwargs: Any) -> Any:
        plain = weights.numbers(weight)  # FP8 is left to our kernels: MPS cannot convert it
        dense = weights.decoded(plain if plain is not None and plain.dtype in PLAIN else weight, x.dtype)
        return super()._conv_forward(x, dense, *args, **kwargs)  # type: ignore[misc]


class Operations(Mixed):
    Linear = Linear
    MoEExperts = MoEExperts
    Embedding = Embedding

    class Conv1d(Convolution, Mixed.Conv1d): ...

    class Conv2d(Convolution, Mixed.Conv2d): ...

    class Conv3d(Convolution, Mixed.Conv3d): ...

    class ConvTranspose1d(Convolution, Mixed.ConvTranspose1d): ...

    class ConvTranspose2d(Convolution, Mixed.ConvTranspose2d): ...

    class GroupNorm(Differentiable, Mixed.GroupNorm): ...

    class LayerNorm(Differentiable, Mixed.LayerNorm): ...

    class RMSNorm(Differentiable, Mixed.RMSNorm): ...


class TextOperations(Operations):
    """ComfyUI never quantizes the activations of a text encoder."""

    class Linear(Linear):
        def build(self, *args: Any) -> None:
            super().build(*args)
            self._full_precision_mm = True

    class MoEExperts(MoEExperts):
        def build(self, *args: Any) -> None:
            super().build(*args)
            self._full_precision_mm = True
