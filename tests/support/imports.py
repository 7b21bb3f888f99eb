"""What an import pulls in, seen in a fresh interpreter."""

import subprocess
import sys


def loaded_by(code):
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    return {name.partition(".")[0] for name in printed.split()}
