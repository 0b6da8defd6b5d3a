"""What the doctor found, and its text."""

import enum
import textwrap
from dataclasses import dataclass, field

_WIDTH = 110


class Stage(str, enum.Enum):
    """In their order. A crash costs the stage that it happens in."""

    START = "ComfyUI's start"
    CONTRACT = "ComfyUI's names and signatures"
    FIRST_LOAD = "the first load's check"
    KERNELS = "kernels"
    RESIDENT = "resident model"
    OFFLOADED = "offloaded model"
    STREAMED = "streamed model"
    TIMING = "a step's time"


class Outcome(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_APPLICABLE = "not applicable"
    NOT_RUN = "not run"  # because of another check's failure


@dataclass(frozen=True)
class Finding:
    check: str
    outcome: Outcome
    detail: str = ""
    advice: str = ""


@dataclass
class Checkup:
    versions: dict[str, str] = field(default_factory=dict)
    routes: dict[str, str] = field(default_factory=dict)
    checks: list[Finding] = field(default_factory=list)
    step_seconds: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.checks if finding.outcome is Outcome.FAILED]


REPORT_IT = "Please send us this report."
TRY_SAFE_MODE = f"If safe mode is off, turn it on under Settings > Nibble, or with NIBBLE_SAFE=1. {REPORT_IT}"


def as_text(report: Checkup) -> str:
    verdict = f"{len(report.failures)} failed" if report.failures else "all checks hold"
    lines = [f"Nibble doctor: {verdict} ({report.seconds:.0f} s)"]
    lines += _table("Versions", report.versions)
    lines += _table("Routes in use", report.routes)
    lines += ["", "Checks"]
    for finding in report.checks:
        lines += _lines_of(finding)
    lines += _table("One step of the small model", _times(report.step_seconds))
    return "\n".join(lines)


def _table(title: str, rows: dict[str, str]) -> list[str]:
    if not rows:
        return []
    width = max(map(len, rows))
    return ["", title, *(f"  {name:{width}}  {value}" for name, value in rows.items())]


def _lines_of(finding: Finding) -> list[str]:
    outcome = finding.outcome.value.upper() if finding.outcome is Outcome.FAILED else finding.outcome.value
    start = f"  {outcome:16}"
    margin = " " * len(start)
    first, *others = f"{finding.check}: {finding.detail}".removesuffix(": ").splitlines()
    if finding.advice:
        others.append(f"What to do: {finding.advice}")
    lines = textwrap.wrap(first, _WIDTH, initial_indent=start, subsequent_indent=margin)
    for line in others:
        lines += textwrap.wrap(line, _WIDTH, initial_indent=margin, subsequent_indent=margin)
    return lines


def _times(seconds: dict[str, float]) -> dict[str, str]:
    return {name: f"{time * 1e3:8.1f} ms  {seconds['dense'] / time:.2f}x dense" for name, time in seconds.items()}
