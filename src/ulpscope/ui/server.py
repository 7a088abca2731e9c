"""Starting Streamlit from the `ulpscope` command."""

from collections.abc import Sequence
from pathlib import Path

import click
from streamlit.web import cli

from ulpscope.errors import InputError
from ulpscope.ui import startup


def serve(script: Path, options: Sequence[str]) -> None:
    """As `streamlit run script options`, which reads the .streamlit folder beside the script.

    Streamlit has no public way to parse its options. They are parsed here, in this process, so that
    a bad one is reported in one line, and torch loads while the server starts.
    """
    command = cli.main.commands["run"]
    try:
        with command.make_context("ulpscope app", [str(script), *options]) as context:
            if context.params["args"]:
                raise InputError(f"unrecognized argument {context.params['args'][0][:40]!r}")
            startup.begin()
            command.invoke(context)
    except click.ClickException as error:
        raise InputError(error.format_message()) from None
