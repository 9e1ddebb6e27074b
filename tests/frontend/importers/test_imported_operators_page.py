import runpy

import pytest

from support.paths import DOCS


def test_the_page_is_current():
    pytest.importorskip("torch")
    pytest.importorskip("onnx")
    page = runpy.run_path(str(DOCS / "generate_imported_operators.py"))["render"]()
    assert "`convolution`" in page and "`Conv`" in page
    assert (DOCS / "reference" / "imported-operators.md").read_text("utf-8") == page, (
        "run python docs/generate_imported_operators.py"
    )
