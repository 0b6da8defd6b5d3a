"""What the commands take from a user, and what they let through to the terminal."""

import pytest

from comfy_nibble import cli
from comfy_nibble.tests.support.quantizing import saved, toy

CODES = {
    "\x1b[31m": r"\x1b[31m",
    "\x1b]0;title\x07": r"\x1b]0;title\x07",
    "\x9b2J": r"\x9b2J",
    "\r": r"\r",
    "\b": r"\x08",
    "\u202e": r"\u202e",
}


@pytest.mark.slow
@pytest.mark.parametrize("code", CODES, ids=CODES.values())
def test_a_control_character_in_a_name_is_shown_and_not_obeyed(tmp_path, capsys, code):
    source = saved(tmp_path / f"é{code}a.safetensors", toy())
    for arguments in (["inspect", source], ["quantize", source, "--to", "F16"], ["run", source]):
        cli.main(list(map(str, arguments)))
        shown = "".join(capsys.readouterr())
        assert f"é{CODES[code]}a" in shown
        assert f"é{code}" not in shown
    with pytest.raises(SystemExit):
        cli.main(["cache", "list", source.name])
    assert f"é{CODES[code]}a" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["7", "6.5", "900"])
def test_a_small_size_without_a_unit_is_not_taken_for_bytes(capsys, text):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["quantize", "a.gguf", "--to", "Q4_0", "--size", text])
    assert f"Add a unit: {text}GB" in capsys.readouterr().err
