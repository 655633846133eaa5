from graphlib import TopologicalSorter

import pytest


def test_no_modules_import_each_other_in_a_circle_even_for_types():
    graph = pytest.importorskip("grimp", reason="it comes with the lint extra").build_graph("slotwise", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "slotwise.planner.core" in TopologicalSorter(imports).static_order()
