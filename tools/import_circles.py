"""Fails if files of the source import each other in a circle, at the top or inside functions."""

import graphlib

import grimp


def circle(package):
    imports = grimp.build_graph(package, exclude_type_checking_imports=True, cache_dir=None)
    order = graphlib.TopologicalSorter(
        {name: imports.find_modules_directly_imported_by(name) for name in imports.modules}
    )
    try:
        order.prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


if __name__ == "__main__" and (found := circle("unfreeze")):
    raise SystemExit("These files import each other in a circle:\n  " + "\n  -> ".join(found))
