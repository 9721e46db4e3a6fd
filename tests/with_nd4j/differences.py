"""The cases in which ND4J 1.0.0-M2.1 and we disagree, each with its cause, from differences.tsv.

They are expected to fail, strictly: a case that starts to agree must leave the table.
"""

import collections
import csv
from pathlib import Path

import pytest

with Path(__file__).with_suffix(".tsv").open() as _file:
    CAUSES = {(row["check"], row["case"]): row["cause"] for row in csv.DictReader(_file, delimiter="\t")}


def each(check, named_cases):
    """Parameters for pytest. The cases of one name are numbered."""
    seen, parameters = collections.Counter(), []
    for name, case in named_cases:
        seen[name] += 1
        label = f"{name}-{seen[name]}"
        cause = CAUSES.get((check, label))
        # A kernel that crashes or varies has touched memory that is not its own, so its case is not run.
        is_steady = cause is not None and "crashes" not in cause and "varies" not in cause
        marks = [pytest.mark.xfail(reason=cause, strict=True, run=is_steady)] if cause else []
        parameters.append(pytest.param(case, id=label, marks=marks))
    return parameters
