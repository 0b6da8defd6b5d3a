"""GGUF files made by outside code alone: gguf-py's writer, and gguf-py's or libggml's encoders."""

import gguf
import torch

from comfy_nibble.tests.support import libggml

# The types that gguf-py encodes. Tests that keep to them run without libggml.
GGUF_PY_TYPES = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


def block_weights(qtype):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[qtype]][0]


def encode(weight, qtype, use_libggml=False):
    """float (..., columns) -> its uint8 blocks (..., bytes a row), and the float32 values that they hold."""
    if qtype != "F32" and (use_libggml or qtype not in GGUF_PY_TYPES):
        blocks = libggml.quantize(weight, qtype)
        return blocks, libggml.dequantize(blocks, qtype)
    kind = gguf.GGMLQuantizationType[qtype]
    stored = gguf.quantize(weight.float().contiguous().numpy(), kind)
    return torch.tensor(stored).view(torch.uint8), torch.tensor(gguf.dequantize(stored, kind))


def matrices_as(qtype):
    """The mix of published files: matrices with rows of whole blocks in `qtype`, vectors in F32, the rest in F16."""

    def choose(name, weight):
        if weight.ndim < 2:
            return "F32"
        return qtype if weight.ndim == 2 and weight.shape[1] % block_weights(qtype) == 0 else "F16"

    return choose


def write(path, weights, qtype="Q8_0", architecture="flux", metadata=None, use_libggml=False):
    """Writes a state dict, and returns the float32 state dict that the file holds.

    `qtype` is a name, for `matrices_as`, or a function (tensor name, tensor) -> name. A tensor whose rows are not
    whole blocks is stored in rows of one block, with its shape in the metadata, as ComfyUI-GGUF's converter does.
    """
    choose = matrices_as(qtype) if isinstance(qtype, str) else qtype
    writer, decoded = gguf.GGUFWriter(path, architecture), {}
    for key, value in (metadata or {}).items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, weight in weights.items():
        chosen, rows = choose(name, weight), torch.atleast_1d(weight)
        if rows.shape[-1] % block_weights(chosen):
            rows = rows.reshape(-1, block_weights(chosen))
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(weight.shape))
        blocks, values = encode(rows, chosen, use_libggml)
        writer.add_tensor(name, blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType[chosen])
        decoded[name] = values.reshape(weight.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded
