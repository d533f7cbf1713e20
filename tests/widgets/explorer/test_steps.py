"""The Steps tab, and the report of a comparison over steps."""

import numpy as np
from support.stateful import Letters, decoder, detector

from onnxlab import compare, explore

OPTIONS = {"inputs": ["hello", "world"], "tokenizer": Letters(), "steps": 12}


def page_of(view, title):
    return next(page for page in view._tabs.pages if page.title == title)


def test_a_click_on_a_token_shows_the_choices_and_blames_its_step():
    view = explore(decoder(), decoder("swap"), **OPTIONS)
    page, sample = page_of(view, "Steps"), view.comparison.worst_sample
    assert page._texts.value.count("data-key") == 24 and "going on" not in page._texts.value
    page._texts._handle_custom_msg({"key": "a5"}, [])
    best, share = view.comparison.tokens(sample).top_b[5][0]
    assert f"“{best}”" in page._choices.value and f"{share:.3g}" in page._choices.value
    assert "Step 5 is handed bad state. Culprits at step 0" in page._culprits.value
    assert "present.1." in page._culprits.value and f"comparison.at(5, {sample})" in view.to_html()
    view._tabs.turn_to(culprits := page_of(view, "Culprits"))
    assert "Step 5 goes wrong" in culprits._notes.value
    view.close()


def test_a_stream_has_a_chart_to_click():
    chunks = {"chunk": np.ones((20, 4))}
    view = explore(detector(), detector(0.02), inputs=chunks, batch_size=1, steps=True)
    page = page_of(view, "Steps")
    page._chart._receive({"key": "19", "side": "a"})
    assert "Culprits at step 0" in page._culprits.value and not page._texts.value
    view.close()


def test_the_report_has_both_texts_and_keeps_them_text():
    class Hostile(Letters):
        def decode(self, tokens):
            return '"><script>' * len(tokens)

    result = compare(decoder(), decoder("swap"), **OPTIONS | {"tokenizer": Hostile()})
    assert "let B go on" in result._repr_html_() and "Divergences" in repr(result)
    page = result.to_html()
    assert page.count("data-key") == 48 and "<script>" not in page and "let B go on" not in page
