"""Runs a model's own forward with each block on this rank's tokens. No model code is copied.

Between blocks a stream keeps its full length, with zeros for the other ranks' tokens. So whatever the model does
there by position, such as adding a ControlNet's residual, stays right. The last block's result is gathered.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from comfy_nibble.errors import NibbleError
from comfy_nibble.kernels.routes import MANY_ROWS
from comfy_nibble.parallel import splittable
from comfy_nibble.parallel.splittable import Arguments, Block
from comfy_nibble.parallel.tokens import Tokens

_unsplit_layers: re.Pattern[str] | None = None  # while a block runs on this rank's tokens


def sees_own_tokens(layer_name: str) -> bool:
    """Whether the layer that is being called has an input that no other rank has."""
    return _unsplit_layers is not None and not _unsplit_layers.search(layer_name)


def named(function: Callable[..., Any], args: Any, kwargs: Arguments) -> Arguments:
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


def _as_in_one_process(forward: Callable[[Tensor], Tensor], share: float, x: Tensor) -> Tensor:
    """A layer picks its route by the number of rows, so a few get rows of zeros in place of the other ranks'."""
    rows = x.flatten(0, -2)
    if (missing := min(round(len(rows) / share), MANY_ROWS) - len(rows)) <= 0:
        return forward(x)
    return forward(torch.nn.functional.pad(rows, (0, 0, 0, missing)))[: len(rows)].view(*x.shape[:-1], -1)


class _Split:
    """One call of the model."""

    def __init__(self, net: Module) -> None:
        self.net, self.blocks = net, splittable.blocks_of(net)
        self.last = list(self.blocks)[-1]
        self.joint: Tokens | None = None
        self.padding = contextlib.ExitStack()
        self.too_short = self.gathers = self.spanning = self.attended = False

    def hook(self, stack: contextlib.ExitStack) -> None:
        stack.push(self.padding)
        for name, rule in self.blocks.items():
            block = self.net.get_submodule(name)
            attention = block.get_submodule(rule.attention)
            stack.push(block.register_forward_pre_hook(functools.partial(self._enter, name, rule), with_kwargs=True))
            stack.push(attention.register_forward_pre_hook(lambda *_: setattr(self, "spanning", True)))
            stack.push(attention.register_forward_hook(lambda *_: setattr(self, "spanning", False)))
            stack.push(block.register_forward_hook(functools.partial(self._leave, name, rule)))

    def _own(self, rule: Block, arguments: Arguments) -> None:
        first = arguments[rule.streams[0]]
        if len(rule.streams) == 1 and self.joint and len(self.joint) == first.shape[1] and rule.dim == 1:
            self.streams = {rule.streams[0]: self.joint}  # perhaps text and image in one, which keep their owners
        else:
            self.streams = {stream: Tokens.of(arguments[stream].shape[rule.dim]) for stream in rule.streams}
        runs = sum(self.streams.values(), Tokens(())).runs
        if rule.dim == 2:  # [B, frames, rows, columns, D] is split by rows
            runs = (tuple(rows * first.shape[3] for rows in runs[0]),) * first.shape[1]
        if self.joint not in (None, Tokens(runs)):
            raise self.changed("changes the length of its sequence between blocks")
        self.joint, self.too_short = Tokens(runs), not all(map(all, runs))

    def _enter(self, name: str, rule: Block, block: Module, args: Any, kwargs: Arguments) -> Any:
        global _unsplit_layers
        arguments = named(block.forward, args, kwargs)
        self._own(rule, arguments)
        if self.too_short:  # a block cannot run on no tokens, so each rank runs them all
            return None
        assert self.joint
        self.mask, self.attended = rule.localize(arguments, self.joint, self.streams), False
        arguments |= {stream: tokens.own(arguments[stream], rule.dim) for stream, tokens in self.streams.items()}
        arguments["transformer_options"] = arguments["transformer_options"] | {
            "optimized_attention_override": self._attention
        }
        _unsplit_layers = re.compile(rf"{re.escape(name)}\.({rule.unsplit})")
        self._pad_few_rows(name, block)
        return (), arguments

    def _pad_few_rows(self, name: str, block: Module) -> None:
        counts = {stream: tokens.counts()[dist.get_rank()] for stream, tokens in self.streams.items()}
        for path, layer in block.named_modules(prefix=name) if min(counts.values()) < MANY_ROWS else ():
            if getattr(layer, "fast", False) and sees_own_tokens(path):
                stream = splittable.stream_of(path, list(counts))
                share = counts[stream] / len(self.streams[stream])
                layer.forward = functools.partial(_as_in_one_process, layer.forward, share)
                self.padding.callback(delattr, layer, "forward")

    def _leave(self, name: str, rule: Block, block: Module, args: Any, result: Any) -> Any:
        global _unsplit_layers
        _unsplit_layers, self.gathers = None, self.gathers or name == self.last
        self.padding.close()
        if self.too_short:
            return None
        if not self.attended:
            raise self.changed("has an attention that passes ComfyUI's hook by")
        widen = Tokens.gathered if self.gathers else Tokens.padded
        parts = zip(rule.results, [result] if isinstance(result, Tensor) else result, strict=True)
        whole = tuple(widen(self.streams[stream], part, rule.dim) for stream, part in parts)
        return whole[0] if isinstance(result, Tensor) else whole

    def _attention(self, func: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, **kw: Any) -> Any:
        if not self.spanning:
            return func(q, k, v, heads, mask, **kw)
        if mask is not None or not q.shape == k.shape == v.shape:
            raise self.changed("has an attention with a mask or shapes of its own")
        if not kw.get("skip_reshape"):
            q, k, v = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
        by_heads = functools.partial(func, **(kw | {"skip_reshape": True, "skip_output_reshape": True}))
        assert self.joint
        out, self.attended = self.joint.attend(by_heads, q, k, v, self.mask), True
        return out if kw.get("skip_output_reshape") else out.transpose(1, 2).flatten(2)

    def changed(self, how: str) -> NibbleError:
        return NibbleError(
            f"This {type(self.net).__name__} {how}, so its sequence cannot be split. Another pack or a newer ComfyUI "
            "may have changed it. Update ComfyUI-Nibble, or bypass the Parallel node."
        )


def forward(net: Any, arguments: Arguments) -> Any:
    """`net._forward(**arguments)`, by all ranks at once."""
    global _unsplit_layers
    split = _Split(net)
    try:
        with contextlib.ExitStack() as stack:
            split.hook(stack)
            result = net._forward(**arguments)
    finally:
        _unsplit_layers = None
    if not split.gathers:
        raise split.changed("skips its last block")
    return result
