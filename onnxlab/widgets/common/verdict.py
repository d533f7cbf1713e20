"""A result as a banner and a table of outputs."""

from onnxlab.comparing import report
from onnxlab.comparing.subject import Subject
from onnxlab.views import html
from onnxlab.views.report import as_html
from onnxlab.widgets.common.elements import Message, Text, problem
from onnxlab.widgets.common.runs import Result
from onnxlab.wording import shorten

_LONGEST_REASON = 2_000  # however long the names in it, the verdict has room in a snapshot


class Verdict:
    """It remembers what it shows, so that a snapshot's code always belongs to the snapshot's verdict."""

    def __init__(self) -> None:
        self.banner, self.outputs = Message("onnxlab-result"), Text("onnxlab-outputs", "onnxlab-result")
        self.subject: Subject | None = None

    def show(self, result: Result) -> None:
        self.subject = result.subject
        if result.comparison is None:
            self.banner.say(problem(result.error, "Not compared"))
            self.outputs.value = ""
            return
        reason = shorten(result.comparison.reason, _LONGEST_REASON)
        self.banner.say(as_html([report.headline(result.comparison, reason)]))
        self.outputs.value = html.table(report.brief_outputs(result.comparison.worst_figures), 6)

    def clear(self) -> None:
        self.subject = None
        self.banner.value = self.outputs.value = ""
