"""Takes a session's whole state, for a checkpoint, a fork or sleep."""

from __future__ import annotations

from dataclasses import replace

from ..config import Settings
from ..kernel.transfer import SandboxEnded, Transfer
from . import notices, variables
from .blob import Span
from .checkpoint import State
from .seat import Seat
from .spool import Spool
from .turns import Turns
from .variables import NotMoved


async def capture(
    base: State, seat: Seat, turns: Turns, settings: Settings, *, insist: bool
) -> State:
    """`base` with the variables and the files. The caller has the turn.

    If the variables cannot be saved this raises NotMoved. With `insist` it goes on, with those of
    the last automatic checkpoint or with none.
    """
    try:
        return await _capture(base, seat, turns, settings, insist)
    except SandboxEnded:  # its replacement holds what is left
        return await _capture(base, seat, turns, settings, insist)


async def _capture(
    base: State, seat: Seat, turns: Turns, settings: Settings, insist: bool
) -> State:
    saved: Span | None
    unsaved = ""
    try:
        saved = await variables.pull(*await turns.snapshot())
    except NotMoved as why:
        if not insist:
            raise
        saved, behind = seat.keepsake.variables, seat.keepsake.behind
        if not saved:
            unsaved = f"{notices.unsaved(str(why))}."
        elif behind:
            unsaved = f"{notices.restored(behind, str(why))}."
    spool, transfer = Spool(), Transfer(await seat.live(), settings.control_timeout)
    haul = await spool.update(transfer, settings.limits.workspace, final=False)
    if haul.missed and seat.kernel is not transfer.kernel:
        raise SandboxEnded("The sandbox ended while its files were saved.")
    told = [*(loss.earlier() for loss in seat.untold), unsaved, notices.left_behind(haul)]
    lost = {
        "state": not saved or any(loss.state == "lost" for loss in seat.untold),
        "workspace": not haul.whole or any(loss.workspace == "lost" for loss in seat.untold),
    }
    return replace(
        base,
        variables=saved,
        files=spool.held,
        notice=" ".join(filter(None, told)),
        lost=tuple(filter(lost.get, lost)),
    )
