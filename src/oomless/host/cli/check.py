"""`oomless check`"""

from typing import Annotated

import typer

from oomless.host.cli import options, output
from oomless.host.cli.options import Command as Command
from oomless.host.render import terminal
from oomless.host.run import environment


@options.rehearsing
def check(
    context: typer.Context,
    shared: options.Rehearsing,
    verify: Annotated[
        bool, options.option("--verify/--no-verify", "", "Rehearse the first fix as well. Default: yes.")
    ] = True,
) -> None:
    """Rehearse a training script on a virtual GPU, and say whether, where and why it runs out of memory.

    TARGET is script.py, notebook.ipynb, -m module, or -- COMMAND. Our options go before it.

    Exits 0 if it fits, 1 if not, 2 for a usage error or the script's own error, and 3 if inconclusive.
    """
    environment.require_platform()
    # These need Linux even to be imported.
    from oomless.host.busy_card import against_the_card_now
    from oomless.host.check import check as run_check

    request = shared.request(context.meta["target"], shared.gpu)
    report = shared.run(request, lambda listener: run_check(request, listener, verify))
    report = against_the_card_now(report, is_named=shared.gpu is not None)
    output.deliver(report, terminal.render(report), shared.json)
    output.tell(output.write_pictures(report, shared.html, shared.snapshot))
    raise typer.Exit(report.verdict.exit_code)
