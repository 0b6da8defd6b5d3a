"""Nothing is lost or left behind: by a kill, a full disk, a cancel or a wrong call. And the cache."""

import gc
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from comfy_nibble import cli
from comfy_nibble.commands.comfyui import PACK
from comfy_nibble.errors import NibbleError
from comfy_nibble.loaders import file_names, identity
from comfy_nibble.loaders.files import opening
from comfy_nibble.loaders.model import load_model
from comfy_nibble.quantize import cache, cache_folder, convert, digests, families, publishing, writers
from comfy_nibble.tests.support import host_models
from comfy_nibble.tests.support.quantizing import QKV, keys_in, plan_for, quantize, saved, toy, types_in, values_in

as_in_a_node = host_models.as_in_a_node


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "toy.safetensors", toy())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def child(code, *arguments):
    start = f"import runpy, sys; runpy.run_path({str(PACK / '__init__.py')!r}); from pathlib import Path\n"
    command = [sys.executable, "-I", "-c", start + code, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


# ---- Writing

STOPS_AT_EACH_STAGE = """
from comfy_nibble import cli
from comfy_nibble.quantize import convert, encoding, publishing

def stopping(function):
    def call(*arguments):
        print(function.__name__, flush=True), input()
        return function(*arguments)
    return call

encoding.Encoder.run = stopping(encoding.Encoder.run)
convert._verify = stopping(convert._verify)
publishing._name = stopping(publishing._name)
assert not any(name.startswith("comfy.") for name in sys.modules)
cli.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_kill_at_any_stage_leaves_the_source_and_the_old_output(tmp_path, source):
    (target := tmp_path / "out.gguf").write_bytes(b"the old output")
    before = contents(tmp_path)
    with child(STOPS_AT_EACH_STAGE, "quantize", source, "--to", "f16", "-o", target, "--overwrite") as process:
        try:
            while True:  # a kill runs no code, so what is on disk at each stop is what it would leave
                stage = process.stdout.readline().strip()
                if (stage, sys.platform) != ("_name", "win32"):  # there it is closed for the instant of its naming
                    publishing.sweep(tmp_path)
                [partial] = contents(tmp_path).keys() - before.keys()  # and no sweep takes a running process's file
                assert before.items() <= contents(tmp_path).items()
                assert (tmp_path / partial).suffix not in file_names.CONTAINERS
                if stage == "_name":
                    break
                print(file=process.stdin, flush=True)
        finally:
            process.kill()
    assert contents(tmp_path).keys() == {*before, partial}
    assert target.read_bytes() == b"the old output"
    convert.write(plan_for(source, "F16"), target, overwrite=True)
    assert contents(tmp_path).keys() == before.keys()
    assert types_in(target)[QKV] == "F16"


@pytest.mark.parametrize("preset", ["Q8_0", "fp8_e4m3"])
@pytest.mark.parametrize("share", [0, 0.5, 0.9999])
def test_a_disk_that_fills_up_loses_nothing(tmp_path, source, preset, share):
    resource = pytest.importorskip("resource")
    target, _ = quantize(source, preset)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(NibbleError, match=f"{target.name} was not written.*Make room"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(target.stat().st_size * share), limits[1]))
        try:
            quantize(source, preset, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_too_little_disk_is_refused_before_the_work(tmp_path, source, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(NibbleError, match=r"needs 1\.\d MB, and the disk .* has 500\.0 kB free"):
        quantize(source, "Q8_0", progress=pytest.fail)


def test_progress_counts_bytes_and_a_cancel_at_any_point_leaves_nothing(tmp_path, source):
    calls = []
    quantize(source, "Q8_0", progress=lambda *call: calls.append(call))[0].unlink()
    assert calls == sorted(calls)
    assert calls[-1] == (sum(tensor.nbytes for tensor in toy().values()),) * 2
    for stop in {done for done, _ in calls}:

        def cancel(done, total, stop=stop):
            if done == stop:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            quantize(source, "Q8_0", progress=cancel)
        assert os.listdir(tmp_path) == [source.name]


def test_a_name_that_is_taken_meanwhile_is_not_overwritten(tmp_path, source):
    theirs = tmp_path / "toy-Q8_0.gguf"
    with pytest.raises(NibbleError, match="already exists"):
        quantize(source, "Q8_0", progress=lambda *_: theirs.write_bytes(b"theirs"))
    assert theirs.read_bytes() == b"theirs"
    assert len(os.listdir(tmp_path)) == 2


def test_a_source_that_changes_meanwhile_is_noticed(tmp_path, source):
    with pytest.raises(NibbleError, match="changed on disk"):
        quantize(source, "Q8_0", progress=lambda *_: os.utime(source, ns=(1, 1)))
    assert os.listdir(tmp_path) == [source.name]


@pytest.mark.parametrize(
    ("old", "new"), [(b"comfy_quant", b"comfy_quanx"), (b"F8_E4M3", b"F8_E5M2"), (b"256,512", b"512,256")]
)
def test_a_file_that_does_not_read_back_gets_no_name(tmp_path, source, monkeypatch, old, new):
    header = writers.SafetensorsWriter.header
    monkeypatch.setattr(writers.SafetensorsWriter, "header", lambda *given: header(*given).replace(old, new, 1))
    with pytest.raises(NibbleError, match="did not read back"):
        quantize(source, "fp8_e4m3")
    assert os.listdir(tmp_path) == [source.name]


def run(*arguments):
    return cli.main(list(map(str, arguments)))


def test_the_command_replaces_a_file_only_on_request_and_never_its_source(tmp_path, source, capsys):
    (recipe := tmp_path / "rules.txt").write_text("qkv = Q8_0\r\n", "utf-8-sig")
    target = tmp_path / "toy-Q4_0.gguf"
    assert run("quantize", source, "--to", "q4_0", "--dry-run") == 0
    assert not target.exists()
    assert f"55,296  '{QKV}'" in capsys.readouterr().out
    assert run("quantize", source, "--to", "q4_0") == 0
    assert capsys.readouterr().out.splitlines()[-1] == str(target)
    assert run("quantize", source, "--to", "q4_0", "--recipe", recipe) == 1
    assert types_in(target)[QKV] == "Q4_0"
    assert run("quantize", source, "--to", "q4_0", "--recipe", recipe, "--overwrite") == 0
    assert types_in(target)[QKV] == "Q8_0"
    os.link(source, link := tmp_path / "link.safetensors")
    before = contents(tmp_path)
    for output, message in ((source, "is the source"), (link, "is the source"), (target, "in .safetensors")):
        assert run("quantize", source, "--to", "int8", "-o", output, "--overwrite") == 1
        assert message in capsys.readouterr().err
    assert run("quantize", source, "--to", "Q9") == 1
    assert "Q4_K_M" in capsys.readouterr().err
    assert contents(tmp_path) == before


# ---- The cache


@pytest.fixture
def root(tmp_path):
    return tmp_path / "models" / cache_folder.FOLDER


def cached(root):
    return [entry.path.name.partition(".")[0] for entry in cache_folder.entries(root / cache_folder.LAYOUT)]


def test_a_hit_does_not_read_the_source_and_a_copy_shares_the_entry(tmp_path, source, root, monkeypatch):
    entry = cache.quantized(source, "q8_0", root)
    assert entry.read_bytes() == quantize(source, "Q8_0")[0].read_bytes()
    monkeypatch.setattr(convert, "write", pytest.fail)
    assert cache.quantized(shutil.copy(source, tmp_path / "copy.sft"), "Q8_0", root) == entry
    opened, real = [], opening.open_model_file
    monkeypatch.setattr(opening, "open_model_file", lambda path: opened.append(path) or real(path))
    monkeypatch.setattr(digests, "begin", pytest.fail)
    assert cache.quantized(source, "Q8_0", root) == entry
    assert opened == [entry]


def test_the_key_follows_content_config_preset_and_recipe_version(source, root, monkeypatch):
    entries, status = [cache.quantized(source, "Q8_0", root)], source.stat()
    source.write_bytes(saved(source.with_name("other.sft"), toy(seed=9)).read_bytes())
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))  # the same name, size and time
    entries.append(cache.quantized(source, "Q8_0", root))
    assert values_in(entries[1])["head.weight"].allclose(toy(seed=9)["head.weight"].float(), atol=1e-6)
    entries.append(cache.quantized(source, "Q4_0", root))
    file_names.config_path(source).write_text('{"transformer": {}}')
    entries.append(cache.quantized(source, "Q4_0", root))
    assert keys_in(entries[-1])["config"] == '{"transformer": {}}'
    monkeypatch.setattr(families, "RECIPE_VERSION", families.RECIPE_VERSION + 1)
    assert len({*entries, cache.quantized(source, "Q4_0", root)}) == 5


def test_an_overwritten_source_is_noticed_on_a_disk_without_times_of_change(source, root, monkeypatch):
    monkeypatch.setattr(identity, "_changed", lambda path, status: status.st_mtime_ns)  # as FAT and exFAT give it
    for seed in (1, 2):
        source.write_bytes(saved(source.with_name("other.sft"), toy(seed)).read_bytes())
        os.utime(source, (10**9, 10**9))
        entry = cache.quantized(source, "Q8_0", root)
        assert values_in(entry)["head.weight"].allclose(toy(seed)["head.weight"].float(), atol=1e-6)
    monkeypatch.setattr(digests, "begin", pytest.fail)
    assert cache.quantized(source, "Q8_0", root) == entry


def test_a_source_that_would_not_shrink_is_loaded_as_it_is(source, root):
    for made, asked in (("Q4_0", "Q8_0"), ("fp8_e4m3", "Q8_0"), ("BF16", "BF16")):
        path, _ = quantize(source, made)
        assert cache.quantized(path, asked, root) is path
    assert not root.exists()


DAMAGE = {
    "cut": lambda entry: os.truncate(entry, 9000),
    "changed": lambda entry: entry.write_bytes(entry.read_bytes()[:-9000] + b"\1" * 9000),
    "removed": lambda entry: entry.unlink(),
    "records": lambda entry: [path.write_text("[") for path in entry.parent.rglob("*.json")],
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(source, root, damage):
    entry = root / cache_folder.LAYOUT / cache.quantized(source, "Q8_0", root).name
    sound = entry.read_bytes()
    time.sleep(0.02)  # a tick of the file system's clock
    DAMAGE[damage](entry)
    assert cache.quantized(source, "Q8_0", root).read_bytes() == sound
    assert len(cached(root)) == 1


def test_the_least_recently_used_entry_that_is_not_in_use_is_evicted(tmp_path, root, monkeypatch):
    paths = {name: saved(tmp_path / f"{name}.sft", toy(seed)) for seed, name in enumerate("abcde")}

    def use(name):
        time.sleep(0.02)
        return cache.quantized(paths[name], "Q8_0", root)

    held = use("a")
    monkeypatch.setenv(cache_folder.LIMIT, str(3.5 * held.stat().st_size / 1e9))
    for name in "bcbd":
        use(name)
    assert cached(root) == ["a-Q8_0", "b-Q8_0", "d-Q8_0"]
    del held
    use("e")
    assert cached(root) == ["b-Q8_0", "d-Q8_0", "e-Q8_0"]
    monkeypatch.setenv(cache_folder.LIMIT, "lots")
    with pytest.raises(NibbleError, match="NIBBLE_CACHE_GB is 'lots'"):
        use("a")


def test_an_entry_stays_while_comfyui_may_load_it_again(tmp_path, root):
    model = load_model(cache.quantized(saved(tmp_path / "a.sft", host_models.flux_weights()), "Q8_0", root))
    expected, (factory, arguments) = host_models.sample(model), model.cached_patcher_init
    del model
    gc.collect()
    assert cache_folder.clear(root / cache_folder.LAYOUT)[0] == []
    assert host_models.sample(factory(*arguments)).equal(expected)
    del factory, arguments
    gc.collect()
    assert len(cache_folder.clear(root / cache_folder.LAYOUT)[0]) == 1


BUILDS_SLOWLY_AND_HOLDS = """
from comfy_nibble.commands import comfyui
comfyui.make_importable()
from comfy_nibble.quantize import cache
stops = [True]

def progress(done, total):
    if done and stops:
        print(stops.pop(), flush=True), input()

entry = cache.quantized(Path(sys.argv[1]), "F16", Path(sys.argv[2]), progress)
print(entry, flush=True), input()
"""


@pytest.mark.slow
def test_two_processes_make_an_entry_once_and_keep_it_for_each_other(tmp_path, source, root, monkeypatch, capsys):
    monkeypatch.setattr(convert, "write", pytest.fail)
    waits = []
    with child(BUILDS_SLOWLY_AND_HOLDS, source, root) as other:
        try:
            assert other.stdout.readline() == "True\n"

            def let_it_finish(*_):
                waits.append(True)
                if len(waits) == 2:
                    print(file=other.stdin, flush=True)

            assert str(cache.quantized(source, "F16", root, let_it_finish)) == other.stdout.readline().strip()
            assert run("cache", "clear", "--base-directory", tmp_path) == 0
            assert "In use, so not removed: toy-F16." in capsys.readouterr().out
        finally:
            other.kill()
    assert len(cache_folder.clear(root / cache_folder.LAYOUT)[0]) == 1


def test_the_command_lists_and_clears_our_files_only(tmp_path, source, root, capsys):
    cache.quantized(source, "Q8_0", root)
    own = [saved(folder / "mine.safetensors", toy()) for folder in (root, root / cache_folder.LAYOUT)]
    assert run("cache", "--base-directory", tmp_path) == 0
    shown = capsys.readouterr().out
    assert "toy-Q8_0." in shown
    assert re.search(r"1 entries, 55\d\.\d kB of 100\.00 GB", shown)
    assert "mine" not in shown
    assert run("cache", "clear", "--base-directory", tmp_path) == 0
    assert cached(root) == []
    assert all(path.exists() for path in (*own, source))
