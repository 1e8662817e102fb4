"""Takes a session's whole state, for a checkpoint, a fork or sleep."""

from __future__ import annotations

from dataclasses import replace

from ..config import Settings
from ..kernel.transfer import SandboxEnded, Transfer
from . import notices, variables
from .checkpoint import State
from .seat import Seat
from .spool import Spool
from .turns import Turns
from .variables import NotMoved


async def capture(
    base: State, seat: Seat, turns: Turns, settings: Settings, *, insist: bool
) -> State:
    """`base` with the variables and the files. The caller has the turn.

    If the variables cannot be saved this raises NotMoved, or with `insist` goes on without them.
    """
    try:
        return await _capture(base, seat, turns, settings, insist)
    except SandboxEnded:  # its replacement holds what is left
        return await _capture(base, seat, turns, settings, insist)


async def _capture(
    base: State, seat: Seat, turns: Turns, settings: Settings, insist: bool
) -> State:
    saved, unsaved = None, ""
    try:
        saved = await variables.pull(*await turns.snapshot())
    except NotMoved as why:
        if not insist:
            raise
        unsaved = f"{notices.unsaved(str(why))}."
    spool, transfer = Spool(), Transfer(await seat.live(), settings.patience)
    haul = await spool.update(transfer, settings.limits.workspace, final=False)
    if haul.missed and seat.kernel is not transfer.kernel:
        raise SandboxEnded("The sandbox ended while its files were saved.")
    told = [*(loss.earlier() for loss in seat.untold), unsaved, notices.left_behind(haul)]
    return replace(base, variables=saved, files=spool.held, notice=" ".join(filter(None, told)))
