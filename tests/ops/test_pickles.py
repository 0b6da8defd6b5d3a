"""Our tensor classes have names of their own, and what the first release pickled under the old ones still loads."""

import base64
import pickle
import zlib

import comfy.model_management
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfy_nibble.ops import arranged, ggml, parts, sealing
from comfy_nibble.ops.tensor import GGMLTensor

VALUES = (torch.arange(64.0).view(2, 32) - 32) / 8
# Pickled by 6c066ca: VALUES as Q8_0, the same as a model's weight, the class of guarded tensors, and the parameters of
# two arranged tensors.
OLD_PICKLE = """
eNrtlDtoFEEYx/fu9jbm4mkQQSMIMfg4FY5ogo/GIgRFVmOiItvIMLszuVnd29ndmU2IEIig4SJTCI5gkcLCIoVFCgsLCwsLCwsLCwsLCwsFC4sUCin8
dvc0+Gjt3OIe3/y/9292wbxft4z8mdcNZbkB964LrXZ4vD09h0LfdQPa5JFoShoKnmi1CSXUTf1A6ns6d0ExwRJrtVnyxGNNlEo/gAjbujqCCk80cxQ8
GqpeyAR84RbVqh8FHBM0nfA2cuckFaAaO1UyjIXynVqwvnz62+C1lcmB5kL5/KcKfM7HRsPph3qjhEvu8QDN0ET4PIxLIHDqcBL4UgYU0ZD4OIzLHacG
RjkXUST8G1TElfnYbDhVMArGExlX7bJTgX9+KGPLNh0zi8HDVtxjm2kKORtOTyYuSo4NL2+hNgbVXipstbjkbAHJydEjx0aPD48cHx0+NnwiLsJ6URpX
7PEJGZtTEOxqbPxNW8LNcaP7NBZuddRd/WD54aOVx6tPnj57/uLlq9dv3r57/+Hj5y9rX9eNFWP969qXzx8/vH/39s3rVy9fPH/29Mnq45VHD5cf6Luq
c0vf1he1bdhle2hR20N2aVEvqT4YV0A9CdOCDfVdSAhNKBn3vWyZBy9qCT6qDwV4jqcSedkaaxM5AmfOnD+nVQ+KcILbf+WjcAL3sQyhyUIHUW/mlFSF
hwOqJ1SNJ34LkWwbWlXzQULcaWBAjmSAdAWCYRBA9YOLIIsLuTl1Ag2DQiY4FBEXlEBPdUIl9hglaMans2CwBIVUcJS6aTYEdpiZUAKzWG+Dbf6P1j9B
i23v4sN2sgG2i+0u9s4GJ9getpftY/vZAdZgB5fYoSV2uJO6qhf5osBJd5QVBdiDnf0kwiJ0xvdoBkQFmsxTLi3qfKGq3koxoEuAUCwAxp1/wJgh4Ict
rbZOpTiUsBpyuXh/QUArwoRkyQb+8MMJoNXKzqzfCP7ZiV3JmbQin3rwsmJnVXUy+7mhhEaB918AFhInEmaWurfhhnSztGkoM//KJCY/vJWZ8Fmh7ZJw
YUY9YhZHEZTD7N+ryAOzC2xqIym73LVeKRIxB4KblyDExj20WglPoyyBKmEoT5VcbfdnHqpC/DbY4da4afM78KhGsw==
"""


@pytest.fixture
def old():
    return pickle.loads(zlib.decompress(base64.b64decode(OLD_PICKLE)))


def test_an_old_tensor_has_its_values(old):
    assert type(old["blocks"]) is GGMLTensor
    torch.testing.assert_close(old["blocks"].dequantize(), VALUES, rtol=0, atol=0.02)


def test_an_old_weight_is_still_a_sealed_parameter(old):
    assert isinstance(old["sealed"], torch.nn.Parameter)
    with pytest.raises(RuntimeError, match="stored weight"):
        old["sealed"].copy_(VALUES)


def test_the_old_name_of_guarded_tensors_resolves(old):
    assert old["guarded_class"] is sealing.GuardedTensor


def test_old_arrangements_mean_the_same(old):
    def decoded(name):
        return QuantizedTensor(ggml.blocks(old["blocks"]).view(-1), arranged.LAYOUT, old[name]).dequantize()

    values = old["blocks"].dequantize()
    assert decoded("padded").equal(torch.cat([values, torch.zeros(1, 32)]))
    assert decoded("swapped").equal(values.view(2, 2, 16).transpose(1, 2).flatten(1))


@pytest.mark.parametrize("kind", [GGMLTensor, sealing.GuardedTensor])
def test_comfyui_would_pin_each_class_and_pickle_tells_them_apart(kind):
    assert kind.__name__ in comfy.model_management.PINNING_ALLOWED_TYPES
    assert pickle.loads(pickle.dumps(kind)) is kind


def test_a_tensor_that_is_taken_apart_can_be_put_together():
    fp8 = QuantizedTensor.from_float(VALUES, "TensorCoreFP8Layout", scale="recalculate")
    for tensor in (fp8, ggml.quantize(VALUES, "Q8_0").t()):
        assert parts.put_together(*parts.taken_apart(tensor)).dequantize().equal(tensor.dequantize())
