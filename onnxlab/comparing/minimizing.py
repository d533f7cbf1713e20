"""`Comparison.minimize`: shrink the fault, check it with a verdict, and write the folder."""

import os
from collections.abc import Collection
from typing import Any

from onnxlab import progress
from onnxlab.blame import repro
from onnxlab.blame.engines.specimen import Specimen
from onnxlab.blame.minimizing import bug_report
from onnxlab.blame.minimizing.minimize import minimal
from onnxlab.comparing.comparison import Comparison, compare
from onnxlab.comparing.layers import Inquiry
from onnxlab.comparing.subject import environment
from onnxlab.errors import RunError


@progress.shown()
def minimize(
    inquiry: Inquiry, folder: str | os.PathLike[str], keep_weights: bool, sources: Collection[str]
) -> Comparison:
    case = inquiry.case

    def options(specimen: Specimen) -> dict[str, Any]:
        return {"runtime_a": specimen.a.runtime, "runtime_b": specimen.b.runtime, "timeout": case.timeout}

    def mismatches(specimen: Specimen) -> bool:
        a, b = specimen.a, specimen.b
        return compare(a.model, b.model, inputs=a.feed, samples=1, **options(specimen)).verdict == "mismatch"

    specimen = minimal(inquiry.blame(), case, keep_weights, mismatches)
    a, b = specimen.a, specimen.b
    if not mismatches(specimen):
        raise RunError("Rounding explains what is left of the difference, so no repro was written.")
    files, expected = bug_report.files_of(specimen, case.timeout, environment(), not keep_weights)
    written = repro.write(folder, a._replace(outputs=expected), b, sources, files)
    return compare(
        written / "a.onnx", written / "b.onnx", inputs=written if a.feed else None, **options(specimen)
    )
