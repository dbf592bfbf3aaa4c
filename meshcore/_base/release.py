"""Which meshcore this is. All the processes of a job must agree."""

from typing import Final

RELEASE: Final = "0.1.0"
