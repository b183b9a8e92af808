import graphlib

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """The layers in pyproject.toml say nothing of the modules inside one."""
    graph = grimp.build_graph("energy_tracking", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["energy_tracking.runs.session"]
    graphlib.TopologicalSorter(imports).prepare()
