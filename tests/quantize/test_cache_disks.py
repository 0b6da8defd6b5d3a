"""The cache on full, read-only and other disks, and under a source that is replaced while it is read."""

import errno
import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from comfy_nibble import cli
from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders import file_names, identity
from comfy_nibble.loaders.files import opening
from comfy_nibble.quantize import cache, cache_folder, digests, publishing
from comfy_nibble.tests.support import server
from comfy_nibble.tests.support.command_line import nibble
from comfy_nibble.tests.support.quantizing import keys_in, saved, toy, values_in
from comfy_nibble.tests.support.workflows import node


@pytest.fixture
def root(tmp_path):
    return tmp_path / "models" / cache_folder.FOLDER


@pytest.fixture
def paths(tmp_path):
    return {name: saved(tmp_path / f"{name}.sft", toy(seed)) for seed, name in enumerate("abc")}


def cached(root):
    return [entry.path.name[0] for entry in cache_folder.entries(root / cache_folder.LAYOUT)]


def holds(entry, seed):
    return values_in(entry)["head.weight"].allclose(toy(seed)["head.weight"].float(), atol=1e-6)


@pytest.mark.parametrize("moment", ["before it is mapped", "after it is mapped"])
@pytest.mark.parametrize("was_known", [False, True])
def test_a_source_that_is_renamed_over_poisons_no_entry(tmp_path, paths, root, monkeypatch, moment, was_known):
    old, new = (shutil.copy(paths[name], tmp_path / f"copy-{name}.sft") for name in "ab")
    if was_known:
        cache.quantized(paths["a"], "Q4_0", root)
    real = opening.open_model_file

    def racing(path):
        monkeypatch.setattr(opening, "open_model_file", real)
        early = real(path)
        os.replace(paths["b"], path)
        return early if moment == "after it is mapped" else real(path)

    monkeypatch.setattr(opening, "open_model_file", racing)
    cache.quantized(paths["a"], "Q8_0", root)

    for source, seed in ((paths["a"], 1), (old, 0), (new, 1)):
        entry = cache.quantized(source, "Q8_0", root)
        assert holds(entry, seed)
        assert keys_in(entry)["nibble.source.sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()


def test_a_source_that_is_cut_while_it_is_hashed_is_an_error(paths):
    file = opening.open_model_file(paths["a"])
    os.truncate(paths["a"], 9000)
    with pytest.raises(NibbleError, match="changed on disk"):
        digests.of_model(file, lambda: None)


def test_the_memo_of_a_source_has_the_form_that_earlier_releases_wrote(paths, root):
    def key(value):
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]

    source = paths["a"]
    states = {str(source): identity.sampled_stamp(source), str(file_names.config_path(source)): None}
    expected = {"states": states, "sha256": hashlib.sha256(source.read_bytes()).hexdigest(), "config": key(None)}
    cache.quantized(source, "Q8_0", root)
    assert json.loads((root / "v1" / "sources" / f"{key(str(source))}.json").read_bytes()) == expected


@pytest.fixture
def make_read_only(root, monkeypatch):
    """Permissions do not stop root, whom CI runs as, so the calls that write are refused instead."""

    def refusing(operation):
        def checked(path, *arguments, **options):
            if Path(path).is_relative_to(root):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return operation(path, *arguments, **options)

        return checked

    def apply():
        for name in ("open", "utime", "unlink"):
            monkeypatch.setattr(os, name, refusing(getattr(os, name)))
        monkeypatch.setattr(cache_folder, "write_record", refusing(cache_folder.write_record))

    return apply


def test_a_read_only_cache_serves_its_entries_and_explains_a_miss(tmp_path, paths, root, make_read_only):
    entry = cache.quantized(paths["a"], "Q8_0", root)
    make_read_only()
    for source in (paths["a"], shutil.copy(paths["a"], tmp_path / "copy.sft")):
        assert cache.quantized(source, "Q8_0", root) == entry
    with pytest.raises(NibbleError, match=r"cannot be changed: Read-only.*`nibble_cache` in extra_model_paths.yaml"):
        cache.quantized(paths["b"], "Q8_0", root)


@pytest.fixture
def leave_room(root, monkeypatch):
    """Puts the cache on a large disk where it has that many bytes beside the reserve."""
    usage = shutil.disk_usage(root.parents[1])

    def apply(size):
        def measured(_):
            used = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
            return usage._replace(total=10**12, free=int(cache_folder.RESERVE + publishing.SPARE + size - used))

        monkeypatch.setattr(shutil, "disk_usage", measured)

    return apply


def test_idle_entries_and_leftovers_make_room_on_a_full_disk(paths, root, leave_room):
    size = cache.quantized(paths["a"], "Q8_0", root).stat().st_size
    time.sleep(0.02)  # a tick of the file system's clock
    cache.quantized(paths["b"], "Q8_0", root)
    (root / cache_folder.LAYOUT / f".killed{publishing.PARTIAL}").write_bytes(bytes(size))
    leave_room(2.5 * size)
    assert holds(cache.quantized(paths["c"], "Q8_0", root), 2)
    assert cached(root) == ["b", "c"]


def test_the_cache_leaves_a_reserve_and_removes_nothing_in_vain(paths, root, leave_room):
    held = cache.quantized(paths["a"], "Q8_0", root)
    cache.quantized(paths["b"], "Q4_0", root)
    leave_room(1.9 * held.stat().st_size)
    with pytest.raises(NibbleError, match=r"c.sft needs .* leaves 2.00 GB free.*extra_model_paths.yaml"):
        cache.quantized(paths["c"], "Q8_0", root)
    assert sorted(cached(root)) == ["a", "b"]


def test_the_command_shows_and_removes_unfinished_files(paths, root, capsys):
    cache.quantized(paths["a"], "Q8_0", root)
    (partial := root / cache_folder.LAYOUT / f".killed{publishing.PARTIAL}").write_bytes(bytes(2_000_000))
    assert cli.main(["cache", "--models-directory", str(root.parent)]) == 0
    assert "1 entries and 1 unfinished, 2.6 MB" in capsys.readouterr().out
    assert cli.main(["cache", "clear", "--models-directory", str(root.parent)]) == 0
    assert "Removed 1 entries and 1 unfinished, 2.6 MB" in capsys.readouterr().out
    assert not partial.exists()


def test_the_command_finds_the_cache_that_the_model_paths_name(tmp_path, paths):
    cache.quantized(paths["a"], "Q8_0", tmp_path / "fast" / "cache")
    (config := tmp_path / "paths.yaml").write_text("mine:\n  base_path: fast\n  nibble_cache: cache\n")
    assert "a-Q8_0." in nibble("cache", "--extra-model-paths-config", config).stdout
    config.write_text("mine: [")
    done = nibble("cache", "--extra-model-paths-config", config)
    assert done.returncode == 1
    assert "paths.yaml" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_server_makes_a_deleted_output_again_and_leaves_a_present_one(call, base):
    saved(base / "models" / "diffusion_models" / "deleted.safetensors", toy())
    workflow = {"1": node("NibbleQuantizeFile", source="diffusion_models/deleted.safetensors", preset="Q8_0")}

    def run():
        return server.outputs(call, workflow)["1"]["text"][0]

    report = run()
    assert run() == report  # from ComfyUI's cache
    (path := Path(report.splitlines()[-1])).unlink()
    assert run() == report
    assert path.exists()
