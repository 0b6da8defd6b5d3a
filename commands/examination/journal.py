"""How the examining process tells the doctor what it finds: a line at a time, so that a crash loses nothing."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from comfy_nibble.commands.examination.findings import Checkup, Finding, Outcome, Stage


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def _append(self, kind: str, value: object) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([kind, value]) + "\n")

    def begin(self, stage: Stage) -> None:
        self._append("begin", stage)

    def end(self, stage: Stage) -> None:
        self._append("end", stage)

    def note(self, finding: Finding) -> None:
        self._append("finding", dataclasses.asdict(finding))

    def note_versions(self, versions: Mapping[str, str]) -> None:
        self._append("versions", versions)

    def note_routes(self, routes: Mapping[str, str]) -> None:
        self._append("routes", routes)

    def note_times(self, seconds: Mapping[str, float]) -> None:
        self._append("times", seconds)

    def read_into(self, report: Checkup, cleaned: Callable[[str], str]) -> dict[Stage, bool]:
        """Returns the stages that were begun, and whether each was ended."""
        stages = {}
        *whole_lines, _ = self.path.read_text(encoding="utf-8").split("\n")
        for kind, value in map(json.loads, whole_lines):
            if kind in ("begin", "end"):
                stages[Stage(value)] = kind == "end"
            elif kind == "finding":
                finding = Finding(value["check"], Outcome(value["outcome"]), cleaned(value["detail"]), value["advice"])
                if finding not in report.checks:  # each process starts ComfyUI again
                    report.checks.append(finding)
            elif kind == "times":
                report.step_seconds.update(value)
            else:
                table = report.versions if kind == "versions" else report.routes
                table.update({name: cleaned(text) for name, text in value.items()})
        return stages
