"""`python -m meshcore`."""

from meshcore._cli import main

main(prog_name="meshcore")
