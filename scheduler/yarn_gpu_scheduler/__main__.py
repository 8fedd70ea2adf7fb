"""How a scheduler starts in the background: `CONFIG`, or `--personal STATE_DIR`.

One that has lost its lease starts anew with `--again CONFIG`.
"""

import sys
from pathlib import Path

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.server.serve import serve, serve_personal
from yarn_gpu_scheduler.server.stepping_down import AGAIN

if __name__ == "__main__":
    try:
        if sys.argv[1] == "--personal":
            serve_personal(Path(sys.argv[2]), exit_when_idle=True)
        elif sys.argv[1] == AGAIN:
            serve(Path(sys.argv[2]), has_served=True)
        else:
            serve(Path(sys.argv[1]))
    except YarnGpuError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
