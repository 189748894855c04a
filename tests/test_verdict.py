"""What an audit concludes, and how it says so."""

import torch

from lightning_debias.report.audit_words import Origin
from lightning_debias.workflows.auditing import Audit, AuditOptions
from lightning_debias.workflows.auditing.case import Candidate, Case, Scored
from tests.test_audit_figures import skewed


def test_an_opening_and_candidates_stand_under_the_headline():
    scores, labels = map(torch.tensor, skewed(0, images=300, classes=2))
    case = Case(
        ["a", "b"],
        labels.char(),
        [""] * 300,
        [Scored(name, scores, [0.5, 0.5]) for name in ("old", "new")],
        photo=lambda row: None,
        source="scenes",
        opening=["The <local> head won."],
        candidates=[Candidate("probe", {"mAP": 0.5}), Candidate("local", {"mAP": 0.625}, True)],
    )
    result = Audit.of(case, AuditOptions(resamples=5), Origin())
    lines = [line.split() for line in str(result).splitlines() if line]
    assert lines[1:5] == [
        ["The", "<local>", "head", "won."],
        ["Candidate", "mAP"],
        ["probe", "50.0"],
        ["local", "(chosen)", "62.5"],
    ]
    page = result.save("out").read_text(encoding="utf-8")
    assert page.index("</h1>") < page.index("The &lt;local&gt; head won.") < page.index("62.5")
