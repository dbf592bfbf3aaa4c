"""`python -m meshcore`."""

import gc
import sys

if sys.argv[1:] == ["agent"]:  # as launchers run it, on every host, so the other commands can wait
    gc.disable()  # until it is ready to fork
    from meshcore import MeshError
    from meshcore.launch._agent import serve_one_job

    try:
        serve_one_job()
    except MeshError as error:
        sys.exit(f"Error: {error}")
else:
    from meshcore._cli import main

    main(prog_name="meshcore")
