"""Makes the commands that a message suggests reach the scheduler that the message came from."""

import re

_ASK_A_SCHEDULER = (
    "cancel|checkpoints|delete|list|logs|nodes|outputs|resume|stacks|status|undrain|update|wait|why"
)
_COMMAND = re.compile(rf"`(yarn-gpu (?:{_ASK_A_SCHEDULER})\b(?![^`]* --local)[^`]*)`")


def adapt(message: str, *, local: bool) -> str:
    """With `local`, add --local to each command that the message has in backticks."""
    return _COMMAND.sub(r"`\1 --local`", message) if local else message
