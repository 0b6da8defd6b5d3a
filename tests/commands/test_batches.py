"""Job lists as spreadsheets save them, files from anywhere on disk, and workflows that come out of saved files."""

import json
import wave
from pathlib import Path

import pytest
from PIL import Image

from comfy_nibble import cli
from comfy_nibble.commands import job_lists, typed_values, workflow_files
from comfy_nibble.commands.editor.widgets import Input
from comfy_nibble.demo import WORKFLOW
from comfy_nibble.errors import NibbleError
from comfy_nibble.tests.support.command_line import nibble

INPUTS = {"text": "STRING", "cfg": "FLOAT", "seed": "INT", "on": "BOOLEAN"}
TEXT = 'a café, à "Noël"; señor\nat dusk'
JOBS = [{"text": TEXT, "cfg": 3.5, "on": True}, {"text": "007", "seed": 12, "on": False}]
QUOTED = '"a café, à ""Noël""; señor\nat dusk"'
COMMAS = f"v1.2 p.text,s.cfg,s.seed,s.on\n{QUOTED},3.5,,TRUE\n007,,12,FALSE\n"
SEMICOLONS = f"v1.2 p.text;s.cfg;s.seed;s.on\n{QUOTED};3,5;;WAHR\n007;;12;FALSCH\n"
TABS = f"v1.2 p.text\ts.cfg\ts.seed\ts.on\n{QUOTED}\t3,5\t\tTRUE\n007\t\t12\tFALSE\n"
OBJECTS = [{f"n.{name}": value for name, value in job.items()} for job in JOBS]


def read(folder, text, encoding="utf-8"):
    path = folder / "jobs.csv"
    path.write_text(text, encoding, newline="\r\n")
    return job_lists.read(path).rows


def values(row):
    named = {setting.key.rpartition(".")[2]: setting for setting in row.settings}
    return {
        name: typed_values.for_input(setting.value, Input(name, INPUTS[name]), None, setting.has_decimal_commas)
        for name, setting in named.items()
    }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (COMMAS, "utf-8"),
        (COMMAS, "utf-8-sig"),
        (SEMICOLONS, "cp1252"),
        (TABS, "utf-16"),
        ("sep=;\n" + SEMICOLONS, "utf-8"),
        (f"```csv\n{COMMAS}```\n", "utf-8"),
        ("My jobs, version 1.2,,,\n,,,\n" + COMMAS + ",,,\n\n,,,\n", "utf-8"),
        (f'"p.text", s.cfg, s.seed, s.on, #why,Notes,\n{QUOTED}, "3,5", , true, a note,,\n007, , 12.0, 0\n', "utf-8"),
        ("\n\n".join(map(json.dumps, OBJECTS)), "utf-8-sig"),
        (json.dumps(OBJECTS, indent=2), "utf-16"),
    ],
)
def test_a_job_list_is_read_as_it_was_meant(tmp_path, text, encoding):
    assert [values(row) for row in read(tmp_path, text, encoding)] == JOBS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a fox, red; at dusk", "utf-8"),
        ("рыжая лиса в зимнем лесу на закате", "cp1251"),
        ("夕暮れの赤いきつね", "cp932"),
    ],
)
def test_a_single_column_needs_no_quotes(tmp_path, text, encoding):
    assert [values(row) for row in read(tmp_path, f"p.text\n{text}\n", encoding)] == [{"text": text}]


@pytest.mark.parametrize(
    "text",
    [
        "p.text,s.seed\none,1\ntwo, or more,2\nthree,3",
        'p.text,s.seed\none,1\n"two" or more,2\nthree,3',
        '\n{"p.text": "one"}\n{"p.text": two}\n{"p.text": "three"}',
        '\n{"p.text": "one"}\n{"p.text": "two", "p.text": "more"}\n{"p.text": "three"}',
    ],
)
def test_a_bad_row_spoils_no_other(tmp_path, text):
    assert [(row.number, bool(row.fault)) for row in read(tmp_path, text)] == [(2, False), (3, True), (4, False)]


@pytest.mark.parametrize(
    ("rows", "refused"),
    [
        (",a fox,20\n,a cat,30\n,Total,50\n,,", [4]),
        (',a fox,20\n,a cat,30\n,,\nGesamt:,,"1.050,0"', [5]),
        (",a fox,20\n合計,1,20", [3]),
        (",a fox,20\n,Total,20\n,a cat,40", []),
        (",a fox,20\n,total eclipse,20", []),
        (",a fox,20\n,Total,", []),
        (",a fox,20\nTotal,a cat,20", []),
        (",Total,20", []),
    ],
)
def test_a_tables_total_is_refused_and_a_prompt_is_not(tmp_path, rows, refused):
    found = read(tmp_path, f"notes,p.text,s.steps\n{rows}")
    assert [row.number for row in found if not row.settings] == refused
    assert all("table's total" in row.fault for row in found if not row.settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row that names"),
        ("sampler.seed\n", "holds no job"),
        ("sampler.seed,steps\n1,2", "'steps' names no input"),
        ("sampler.seed,sampler.seed\n1,2", "two columns"),
        ("nowhere.seed\n1", "no nodes are called nowhere"),
        ("PK\x03\x04", "Save its sheet as CSV"),
    ],
)
def test_a_bad_job_list_is_refused_before_comfyui_starts(tmp_path, capsys, text, message):
    (tmp_path / "jobs.csv").write_text(text)
    assert cli.main(["run", str(WORKFLOW), "--batch", str(tmp_path / "jobs.csv")]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "kind", "has_decimal_commas", "value"),
    [
        ("1,024", "INT", False, 1024),
        ("1.024", "INT", True, 1024),
        ("1\u00a0234\u00a0567", "INT", True, 1234567),
        ("1.234,5", "FLOAT", True, 1234.5),
        ("1,125", "FLOAT", True, 1.125),
        ("0,125", "FLOAT", False, 0.125),
        ("\u22121", "INT", False, -1),
        ("75%", "FLOAT", False, 0.75),
        ("1E-05", "FLOAT", False, 1e-5),
    ],
)
def test_a_number_is_read_as_a_spreadsheet_shows_it(text, kind, has_decimal_commas, value):
    assert typed_values.for_input(text, Input("x", kind), None, has_decimal_commas) == value


@pytest.mark.parametrize(
    ("text", "kind", "advice"),
    [
        ("1,125", "FLOAT", "1125 or 1.125"),
        ("2.000", "INT", "2000 or 2,"),
        ("1.23457E+14", "INT", "has rounded it"),
        ("maybe", "BOOLEAN", "true or false"),
    ],
)
def test_an_unclear_value_is_not_guessed(text, kind, advice):
    with pytest.raises(ValueError, match=advice):
        typed_values.for_input(text, Input("x", kind), None)


def test_a_picture_without_a_workflow_is_named(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "bare.png")
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    for name, message in (("bare.png", "holds no workflow"), ("page.mp4", "cannot be read")):
        with pytest.raises(NibbleError, match=f"{name} {message}"):
            workflow_files.read(tmp_path / name)


COUNTED = """
class Counted:
    RETURN_TYPES, FUNCTION = ("FLOAT",), "load"
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})

    def load(self):
        print("a model is loaded")
        return (6.0,)

NODE_CLASS_MAPPINGS = {"Counted": Counted}
"""


def editor_workflow(*nodes):
    """Each node is (class, title, widgets' values, {input: the number of the node that feeds it})."""
    saved, links = [], []
    for key, (kind, title, widget_values, fed) in enumerate(nodes, 1):
        inputs = []
        for name, origin in fed.items():
            links.append([len(links) + 1, origin, 0, key, len(inputs), "*"])
            inputs.append({"name": name, "type": "*", "link": len(links)})
        saved.append({"id": key, "type": kind, "title": title, "inputs": inputs, "widgets_values": widget_values})
    return {"nodes": saved, "links": links, "version": 0.4}


EVERY_MEDIUM = editor_workflow(
    ("LoadImage", "Photo v1.5", ["gone.png", "image"], {}),
    ("ImageScale", None, ["nearest-exact", 16, 16, "disabled"], {"image": 1}),
    ("Counted", None, [], {}),
    ("RepeatImageBatch", None, [2], {"image": 2}),
    ("LoadAudio", None, ["gone.wav"], {}),
    ("CreateVideo", None, [6], {"images": 4, "fps": 3}),
    ("SaveImage", None, ["still"], {"images": 2}),
    ("SaveAnimatedPNG", None, ["moving"], {"images": 4}),
    ("SaveAnimatedWEBP", None, ["moving"], {"images": 4}),
    ("SaveVideo", None, ["film"], {"video": 6}),
    ("SaveAudio", None, ["sound"], {"audio": 5}),
)


@pytest.mark.slow
def test_a_batch_reads_files_anywhere_and_its_files_run_again(tmp_path):
    base, photos = tmp_path / "base", tmp_path / "my photos"
    for folder in (base / "custom_nodes", photos):
        folder.mkdir(parents=True)
    (base / "custom_nodes" / "counted.py").write_text(COUNTED)
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(photos / f"{colour}.png")
    (photos / "broken.png").write_text("no picture")
    with wave.open(str(tmp_path / "hum.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(4000))
    (tmp_path / "workflow.json").write_text(json.dumps(EVERY_MEDIUM))
    rows = ["Photo v1.5.image;ImageScale.width", "red.png;32", "red.png;wide", "lost.png;", "broken.png;"]
    (photos / "jobs.csv").write_text("\n".join([*rows, f"{photos / 'blue.png'};"]))
    flags = ("--base-directory", base, "--cpu")

    arguments = ("--batch", photos / "jobs.csv", "--set", "LoadAudio.audio=hum.wav")
    done = nibble("run", "workflow.json", *arguments, *flags, cwd=tmp_path)

    assert done.returncode == 1
    assert "3 of 5 jobs failed" in done.stderr
    for fault in ("row 3: ImageScale.width cannot take 'wide'", "row 4: The workflow cannot", "row 5: Node 1"):
        assert fault in done.stderr
    assert (done.stdout + done.stderr).count("a model is loaded") == 1
    assert not any((base / "input").rglob("*.*"))
    reported = [line.split("\t") for line in done.stdout.splitlines() if "\t" in line]
    files = {row: {Path(path) for number, path in reported if number == row} for row in ("2", "6")}
    assert len(reported) == 10
    for row, size, colour in (("2", (32, 16), (255, 0, 0)), ("6", (16, 16), (0, 0, 255))):
        with Image.open(next(path for path in files[row] if path.name.startswith("still"))) as still:
            assert (still.size, still.getpixel((0, 0))) == (size, colour)
    assert sorted(path.suffix for path in files["2"]) == [".flac", ".mp4", ".png", ".png", ".webp"]
    for path in files["2"]:
        carried = workflow_files.read(path)
        assert carried.prompt["2"]["inputs"]["width"] == 32
        assert carried.editor["nodes"][0]["widgets_values"] == ["red.png", "image"]
        assert carried.editor["nodes"][1]["widgets_values"] == ["nearest-exact", 32, 16, "disabled"]

    film = next(path for path in files["2"] if path.suffix == ".mp4")
    again = nibble("run", film, "--set", "1.image=my photos/blue.png", *flags, cwd=tmp_path)

    assert again.returncode == 0, again.stderr
    with Image.open(next(line for line in again.stdout.splitlines() if "still" in line)) as still:
        assert (still.size, still.getpixel((0, 0))) == ((32, 16), (0, 0, 255))
