#!/bin/sh
# Installs Slotwise and the packages given as arguments into an image, with its kernels in /opt/slotwise/kernels.
set -eu
umask 022
here=$(dirname "$0")

# The build fails rather than change the version of anything that the engine was tested with.
python3 -m pip list --format=freeze --exclude slotwise >"$here/installed.txt"
python3 -m pip install --no-cache-dir --constraint "$here/installed.txt" "$here/../.." "$@"

# Some Numba releases, vLLM's among them, compare a source's time to a fraction of a second. A layer drops the fraction.
package=$(python3 -I -c 'import slotwise; print(*slotwise.__path__)')
find "$package" -name '*.py' -exec touch --date=@0 {} +
python3 -m compileall -q "$package"

install -D -m 755 "$here/with-kernels" /opt/slotwise/with-kernels
NUMBA_CACHE_DIR=/opt/slotwise/kernels slotwise compile
