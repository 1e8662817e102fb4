"""The startup snapshot, inside a sandbox. Only the template is sent this package.

`template` boots a kernel, has `heap` tidy it, and saves it. `capture` freezes a fork of it,
`layout` turns its memory into system calls, and `loader` makes a program of those. `resources` is
what each copy must open again, and `identity` what it must not share.
See docs/reference/snapshot.md.
"""


class Unsuitable(Exception):
    """This process cannot be saved. The message is the reason, as a clause."""
