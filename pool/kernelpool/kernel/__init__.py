"""One running sandbox, as the host sees it: messages, files and the cause of its death."""

from .channel import Death
from .connection import Kernel
from .exchange import Exchange, Message
from .launch import COMMAND

__all__ = ["COMMAND", "Death", "Exchange", "Kernel", "Message"]
