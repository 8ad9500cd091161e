"""The command line. One file for each command: parse, call, print."""

import atexit
import gc
import importlib
import sys
from typing import Annotated, Any

import oomless
from oomless.common.errors import OomlessError
from oomless.host.cli import streams

COMMANDS = ("check", "fit", "run", "explain", "doctor", "calibrate", "gpus")


def _exit_with_version(is_asked: bool) -> None:
    if is_asked:
        print(f"oomless {oomless.__version__}")
        sys.exit(0)


def _app(names: tuple[str, ...]) -> Any:
    import typer

    app = typer.Typer(
        no_args_is_help=True,
        add_completion=names == COMMANDS,
        pretty_exceptions_enable=False,
        # Otherwise help and usage errors get boxes in a pipe too, and in GitHub Actions colours.
        rich_markup_mode="rich" if sys.stdout.isatty() and sys.stderr.isatty() else None,
    )
    version = typer.Option("--version", help="Show the version and exit.", callback=_exit_with_version, is_eager=True)

    @app.callback()
    def start(unused: Annotated[bool, version] = False) -> None:
        """Learn without a GPU whether, where and why a PyTorch script will run out of GPU memory."""

    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        function = getattr(module, name)
        how: dict[str, Any] = {"short_help": (function.__doc__ or "").partition("\n")[0]}  # or plain help cuts it off
        if hasattr(module, "Command"):  # it takes a target
            how.update(cls=module.Command, no_args_is_help=True, options_metavar="[OPTIONS] TARGET [ITS ARGUMENTS]")
        app.command(**how)(function)
    return app


def _show_error(text: str) -> None:
    from rich.console import Console

    from oomless.host.render.terminal import plain

    Console(stderr=True, soft_wrap=True).print(plain("Error: ", "bold red") + plain(text))


def main() -> None:
    streams.prepare()
    atexit.register(gc.freeze)  # Python would look through all that is left, on its way out
    execute(sys.argv[1:])


def execute(words: list[str]) -> None:
    """Run the command that these words name, and exit with its status."""
    _exit_with_version(words == ["--version"])
    # Only the command that is called is imported: `explain` and `doctor` are meant to answer at once.
    called = tuple(name for name in COMMANDS if words[:1] == [name])
    try:
        if called == ("explain",):
            from oomless.host.cli import explaining

            explaining.run_if_well_formed(words[1:])
        _app(called or COMMANDS)(words, prog_name="oomless")
    except OomlessError as error:
        _show_error(str(error))
        sys.exit(error.exit_code)
    except Exception:  # Python's own status would be 1, which a gate reads as out of memory
        sys.__excepthook__(*sys.exc_info())
        _show_error(
            f"oomless {oomless.__version__} itself failed, as shown above. That says nothing about your script."
        )
        sys.exit(OomlessError.exit_code)
