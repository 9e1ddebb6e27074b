import runpy

from gradkiln.frontend.graph import Graph

from support.paths import DOCS


def test_the_page_is_current_and_complete():
    page = runpy.run_path(str(DOCS / "generate_operators.py"))["render"]()
    assert (DOCS / "reference" / "operators.md").read_text("utf-8") == page, (
        "run python docs/generate_operators.py"
    )
    for name in dir(Graph):
        assert name.startswith("_") or (f"| `{name}" in page and getattr(Graph, name).__doc__), name
