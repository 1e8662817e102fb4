"""The commands, in the order of `kernelpool --help`.

Each line gives a command's name, and `module:attribute` in this package: a function, or a
`typer.Typer` for a command that has commands of its own. Every module here is imported on every
start, so it imports what is slow or optional inside its function.

A command fails by raising; errors.py makes the message and the exit code. It gives another exit
code with `raise typer.Exit(code)`. It takes the pool's settings as settings.py shows.
"""

COMMANDS: list[tuple[str, str]] = [
    ("demo", "demo:demo"),
    ("run", "run:run"),
    ("shell", "shell:shell"),
    ("kernelspec", "kernelspec:app"),
    ("image", "image:app"),
    ("doctor", "doctor:doctor"),
    ("verify", "verify:verify"),
    ("apparmor", "apparmor:apparmor"),
    ("serve", "serve:serve"),
    ("mcp", "mcp:mcp"),
    ("ps", "ps:ps"),
    ("copy-store", "copy_store:copy_store"),
    ("prune", "prune:prune"),
]
