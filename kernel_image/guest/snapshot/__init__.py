"""The startup snapshot, inside a sandbox. Only the template is sent this package.

`template` boots a kernel and saves it. `capture` freezes a fork of the process, `layout` turns its
memory into system calls, and `loader` makes a program of those. `resources` and `identity` are what
each copy must then open again, and what it must not share. docs/snapshot.md has the whole story.
"""


class Unsuitable(Exception):
    """This process cannot be saved. The message completes "There is no snapshot, as ..."."""
