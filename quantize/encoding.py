"""Carries out one step of a plan, a slab of rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.encode import ENCODABLE, Encoded, NotFiniteError, OutOfRangeError, encode_with_error
from comfy_nibble.kernels.encode.feedback import encode_with_feedback
from comfy_nibble.kernels.encode.hessian import factorized
from comfy_nibble.kernels.formats import Packed
from comfy_nibble.loaders.files.model_file import DTYPES
from comfy_nibble.ops import ggml, reshaping
from comfy_nibble.ops.mapped import watching
from comfy_nibble.quantize import native, plans, sources
from comfy_nibble.quantize.plans import Plan, Step

Progress = Callable[[int, int], object]  # the work done, and in all. It may raise, to cancel.

_NATIVE_SLAB = 1 << 20  # kitchen's encoders make many temporaries
_FEEDBACK_SLAB, _FEEDBACK_ROWS = 1 << 27, 24576  # it goes column by column, so it is quickest on many rows at once
_DAMAGED = "holds NaN or infinity. The model is damaged: download or merge it again."
# A relative error that rounding cannot explain: the values are too small for the type's scales.
_LOST = {"F16": 0.01, "F8_E4M3": 0.25, "F8_E5M2": 0.25}
_LOST_BLOCKS = 0.5
_SAMPLED_ROWS, _STANDS_OUT, _MOST_GUESSED = 96, 8, 64  # a column stands out by its mean square, over the median one's


class Piece(NamedTuple):
    """One tensor of the output."""

    name: str
    type: str
    shape: tuple[int, ...]
    chunks: Iterable[Tensor]


@dataclass
class Done:
    step: Step
    squared_error: float = 0.0
    squared_norm: float = 0.0
    out_of_range: bool = False  # the planned type could not hold the values

    @property
    def error(self) -> float:
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0

    def add(self, encoded: Encoded, exact: Tensor) -> None:
        self.squared_error += encoded.squared_error
        self.squared_norm += encoded.squared_norm
        if not encoded.squared_norm and self.step.type not in ("F32", "BF16") and sources.peak(exact):
            self.count(torch.zeros_like(exact), exact)  # so tiny that even the squares are zero

    def count(self, found: Tensor, exact: Tensor) -> None:
        self.squared_error += _squares(found - exact)
        self.squared_norm += _squares(exact)


def _squares(values: Tensor) -> float:
    flat = values.float().flatten()
    total = float(flat.dot(flat))
    return total if 1e-20 < total < 1e30 else float(flat.double().square().sum())  # float32 would lose them


class Encoder:
    def __init__(self, plan: Plan, progress: Progress) -> None:
        self.plan, self.progress = plan, progress
        self.done: list[Done] = []
        self._read, self._total = 0, sum(step.weight.size for step in plan.steps)

    def tick(self, size: int = 0) -> None:
        self.plan.source.report(self.progress, min(self._read + size, self._total), self._total)

    @watching.in_use()
    def run(self, step: Step, take: Callable[[Iterator[Piece]], None]) -> None:
        """`take` consumes the step's tensors. If it is called again, it must drop what the first call gave it."""
        self.tick()
        done = Done(step)
        try:
            try:
                take(self._pieces(done))
            except OutOfRangeError:
                done = Done(plans.rescued(self.plan, step), out_of_range=True)
                take(self._pieces(done))
        except (NotFiniteError, OutOfRangeError) as error:
            raise NibbleError(f"{step.weight.name!r} in {self.plan.source.name} {error.problem}") from error
        self.done.append(done)
        self._read += step.weight.size

    def _pieces(self, done: Done) -> Iterator[Piece]:
        step, weight = done.step, done.step.weight
        if step.copies and weight.stored and "" in weight.stored:
            tensor = weight.stored[""]
            data = ggml.blocks(tensor) if ggml.is_ggml(tensor) else tensor
            yield Piece(weight.name, step.type, weight.shape, data.reshape(-1).split(sources.SLAB))
        elif not step.copies and (step.type in ENCODABLE or step.type in DTYPES):
            yield Piece(weight.name, step.type, weight.shape, self._converted(done))
        else:
            layer = weight.stored if step.copies and weight.stored else self._native(done)
            for leaf, part in layer.items():
                name = weight.name.removesuffix("weight") + leaf
                yield Piece(name, sources.TYPE_OF[part.dtype], tuple(part.shape), [part])

    def _slabs(self, step: Step, values: Tensor, size: int) -> Iterator[Tensor]:
        seen = 0
        for slab in sources.slabs(values, size):
            yield slab
            seen += slab.numel()
            self.tick(step.weight.size * seen // step.weight.numel)

    def _converted(self, done: Done) -> Iterator[Tensor]:
        step = done.step
        if step.is_folded:
            yield from self._folded(done)
            return
        chunks = step.hessian and factorized(step.hessian)
        size = min(_FEEDBACK_SLAB, _FEEDBACK_ROWS * step.weight.shape[1]) if chunks else sources.SLAB
        importance = step.importance
        for index, slab in enumerate(self._slabs(step, step.weight.values(), size)):
            if not step.weight.is_real or step.weight.numel == 1:  # a lone infinity is a clamp's limit
                yield slab.to(DTYPES[step.type])
            elif step.type in ENCODABLE:
                if chunks:
                    encoded = encode_with_feedback(slab, ENCODABLE[step.type], chunks, self.plan.device)
                else:
                    if index == 0 and importance is None and step.type not in DTYPES:
                        importance = guessed_importance(slab)
                    encoded = encode_with_error(slab, ENCODABLE[step.type], importance)
                done.add(encoded, slab)
                yield encoded.blocks
            else:
                _finite_peak(slab)
                codes = slab.to(DTYPES[step.type])
                done.count(codes.float(), slab.float())
                yield codes
        _require_kept(done)

    def _folded(self, done: Done) -> Iterator[Tensor]:
        """Encodes several rows as one, so many that they make whole blocks."""
        step = done.step
        fmt = ENCODABLE[step.type]
        columns = math.prod(step.weight.shape[1:])
        joined = fmt.block_weights // math.gcd(columns, fmt.block_weights)
        importance = None if step.importance is None else step.importance.repeat(joined)
        rows = reshaping.reshaped(step.weight.values(), (step.weight.shape[0] // joined, joined * columns))
        for slab in self._slabs(step, rows, sources.SLAB):
            encoded = encode_with_error(slab, fmt, importance)
            done.add(encoded, slab)
            yield encoded.blocks
        _require_kept(done)

    def _native(self, done: Done) -> native.Layer:
        step, values = done.step, done.step.weight.values()
        peak, parts = _finite_peak(values), []
        for slab in self._slabs(step, values, _NATIVE_SLAB if native.is_by_rows(step.type) else 1 << 62):
            layer, held = native.encode(step.type, exact := slab.float(), peak)
            done.count(held, exact)
            parts.append(layer)
        _require_kept(done)
        return native.joined(parts)


def guessed_importance(rows: Tensor) -> Tensor | None:
    """Where a few columns stand out, training has most often grown them for large inputs. Elsewhere, no guess helps."""
    squares = rows[:: max(1, len(rows) // _SAMPLED_ROWS)].float().square().mean(0)
    squares /= squares.median()
    return (squares / 2).clamp(1, _MOST_GUESSED) if squares.max() >= _STANDS_OUT else None


def round_trip(kind: str, values: Tensor, peak: float) -> Tensor:
    """What float32 rows, of a matrix whose largest magnitude is `peak`, become in a type."""
    if kind in DTYPES:
        return values.to(DTYPES[kind]).float()
    if kind in ENCODABLE:
        fmt = ENCODABLE[kind]
        padded = torch.nn.functional.pad(values, (0, -values.shape[1] % fmt.block_weights))  # a folded tensor's rows
        return routes.decode(Packed(fmt, encode_with_error(padded, fmt).blocks), torch.float32)[:, : values.shape[1]]
    return native.encode(kind, values, peak)[1]


def _finite_peak(values: Tensor) -> float:
    if not math.isfinite(peak := sources.peak(values)):
        raise NotFiniteError(_DAMAGED)
    return peak


def _require_kept(done: Done) -> None:
    # Calibration gives up weights that hardly matter, so only a loss of nearly all says that the values do not fit.
    if not done.error <= _LOST.get(done.step.type, _LOST_BLOCKS if done.step.importance is None else 0.99):
        raise OutOfRangeError(f"has values that {done.step.type} cannot hold. Use the model as it is.")
