"""Where scripts that 0.1.0 installed look for the command."""

from trtcompile.tools.cli import main

__all__ = ["main"]
