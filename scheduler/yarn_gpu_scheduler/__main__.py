"""How the CLI starts a scheduler in the background: `CONFIG`, or `--personal STATE_DIR`."""

import sys
from pathlib import Path

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.server.serve import serve, serve_personal

if __name__ == "__main__":
    try:
        if sys.argv[1] == "--personal":
            serve_personal(Path(sys.argv[2]), exit_when_idle=True)
        else:
            serve(Path(sys.argv[1]))
    except YarnGpuError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
