"""What a plan runs, and why."""

from __future__ import annotations

import dataclasses

from kernelwire import proto


@dataclasses.dataclass(frozen=True)
class Step:
    nodes: list[str]  # Several if they were fused.
    kernel: str  # "view" if nothing runs.
    notes: list[str]  # Fusions, copies, and why each kernel ahead of this one declined.


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Prints the launches, without views and with a layer that repeats listed once."""

    steps: list[Step]
    workspace_bytes: int
    _summary: str = dataclasses.field(default="", repr=False, compare=False)

    @classmethod
    def from_proto(cls, message: proto.Explanation) -> Explanation:
        steps = [Step(list(step.nodes), step.kernel, list(step.notes)) for step in message.steps]
        return cls(steps, message.workspace_bytes, message.summary)

    @property
    def kernels(self) -> list[str]:
        """The kernels that run, in order."""
        return [step.kernel for step in self.steps if step.kernel != "view"]

    def __str__(self) -> str:
        return self.format()

    def format(self, *, all: bool = False) -> str:
        """What `print` shows or, with `all`, every step."""
        workspace = f"workspace: {self.workspace_bytes} bytes"
        if not all:
            return self._summary + workspace
        lines = []
        for number, step in enumerate(self.steps, 1):
            lines.append(f"{number:3}. {step.kernel}: {', '.join(step.nodes)}")
            lines += [f"       {note}" for note in step.notes]
        return "\n".join([*lines, workspace])
