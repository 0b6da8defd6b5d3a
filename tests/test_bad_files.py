"""Each bad file is refused with its name, the cause and a next step. Each odd one draws what the good one draws."""

import os
import re

import pytest
import torch

from comfy_nibble.errors import ModelFileError
from comfy_nibble.loaders.model import load_model
from comfy_nibble.tests import bad_files, tiny_models

NEXT_STEP = r"\. .*\b(download|use|update|rename|put|run|give|unpack|let|wait|choose)\b[^.]+"


@pytest.fixture(autouse=True)
def as_in_the_server():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return bad_files.good_file(tmp_path_factory.mktemp("good") / "good.gguf")


@pytest.fixture(scope="module")
def expected(good, tmp_path_factory):
    with torch.inference_mode():
        return step(load_model(good.write(tmp_path_factory.mktemp("good") / "good.gguf")))


def step(model, scale=1.0):
    [[text, extras]] = tiny_models.conditioning("flux", **bad_files.SIZES)
    return tiny_models.sample(model, [[text * scale, extras]], tiny_models.latent("flux"), steps=1)


def assert_explains(message, path, kind):
    assert message.startswith(f"{path.name} ")
    assert re.search(bad_files.BAD[kind][1], message.removeprefix(path.name)), message
    assert re.search(NEXT_STEP, message, re.IGNORECASE), message


@pytest.mark.parametrize("kind", [kind for kind in bad_files.BAD if kind not in bad_files.SEEN_IN_A_STEP])
def test_a_bad_file_is_refused_at_load(good, tmp_path, kind):
    path = bad_files.write(kind, good, tmp_path)
    with pytest.raises(ModelFileError) as refusal:
        load_model(path)
    assert_explains(str(refusal.value), path, kind)


@pytest.mark.parametrize("kind", bad_files.SEEN_IN_A_STEP)
@pytest.mark.parametrize(
    ("compute", "dtype"), [("exact", torch.float32), ("fast", torch.float32), ("exact", torch.float16)], ids=str
)
def test_a_damaged_scale_stops_the_first_step_every_time(good, tmp_path, kind, compute, dtype):
    path = bad_files.write(kind, good, tmp_path)
    model = load_model(path, compute, {"dtype": dtype})
    for attempt in (model, model.clone()):
        with pytest.raises(ModelFileError) as refusal:
            step(attempt)
        assert_explains(str(refusal.value), path, kind)


def test_a_sound_file_is_not_blamed_for_a_bad_prompt(good, tmp_path):
    assert step(load_model(good.write(tmp_path / "a.gguf")), scale=torch.nan).isnan().all()


@pytest.mark.parametrize("kind", bad_files.ODD)
def test_an_odd_file_draws_the_same(good, expected, tmp_path, kind):
    assert step(load_model(bad_files.write(kind, good, tmp_path))).equal(expected)


@pytest.mark.skipif(os.name != "posix", reason="Windows does not let a mapped file change")
@pytest.mark.parametrize("change", ["overwritten", "truncated", "replaced"])
def test_a_file_that_changes_after_loading_never_draws_something_else(good, expected, tmp_path, change):
    path = good.write(tmp_path / "a.gguf")
    os.utime(path, (1, 1))
    model = load_model(path)
    step(model)
    if change == "replaced":
        bad_files.write("zero_tail", good, tmp_path).replace(path)
        assert step(model).equal(expected)
    else:
        path.write_bytes(bytes(path.stat().st_size if change == "overwritten" else 0))
        with pytest.raises(ModelFileError, match="^a.gguf changed on disk"):
            step(model)
