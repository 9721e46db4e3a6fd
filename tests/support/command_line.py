"""Calls the `unfreeze` command in this process."""

import json

from click.testing import CliRunner

from unfreeze.cli.main import main


def call(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), prog_name="unfreeze", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def call_json(*arguments, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(call(*arguments, "--json", status=status).stdout, parse_constant=refuse)


def failure(*arguments, status=1):
    """The message of a command that must fail for its input."""
    result = call(*arguments, status=status)
    assert result.stdout == ""
    assert "a bug in unfreeze" not in result.stderr
    return result.stderr
