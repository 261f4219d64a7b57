from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.outcome import ResultFolder, say, split_pairs

_NAMED_FILES = 10


def verify_command(
    folder: ResultFolder,
    moved: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="A recorded file or folder, and where it is now.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write verify.json.")] = None,
) -> None:
    """Check a result's hashes against the model, data, config and result files. Exit 1 on any mismatch."""
    from quantscope.signoff.disclosure import override_text

    verification = quantscope.verify(folder, moved=split_pairs(moved, "--moved"), output=output)
    width = max(len(check.role) for check in verification.checks)
    status_width = max(8, *(len(check.status) + 1 for check in verification.checks))
    for check in verification.checks:
        differing = f"; {len(check.differing)} differ" if check.differing else ""
        count = f" ({check.files} files{differing})" if check.files else ""
        say(f"{check.status:{status_width}}{check.role:{width}}  {check.path}{count}")
        for name in check.differing[:_NAMED_FILES]:
            say(f"{'':{width + status_width + 4}}{name}")
    say(*(f"Overridden: {override_text(one)}" for one in verification.overrides))
    say(*(f"Note: {note}" for note in verification.notes))
    if verification.ok:
        has_file = any(check.role == "config" for check in verification.checks)
        caveat = ", but they do not show that the config file as written gives this result: see the notes"
        typer.echo(
            f"All {len(verification.checks)} hashes match{caveat * (has_file and not verification.as_configured)}."
        )
        return
    statuses = [check.status for check in verification.checks if check.status not in ("ok", "unchecked")]
    if not statuses:
        typer.echo(
            "The files match, but the inputs that were in memory are unchecked. "
            "In Python, quantscope.verify(folder, config=config) checks those that have a hash."
        )
        raise typer.Exit(1)
    hint = " For inputs that have moved, add --moved OLD=NEW." if "missing" in statuses else ""
    typer.echo(f"{len(statuses)} of {len(verification.checks)} do not match, so this result is not about them.{hint}")
    raise typer.Exit(1)
