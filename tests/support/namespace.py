"""A network namespace for tests that send UDP. It has loopback, and one address that leads nowhere."""

import os
import subprocess
import sys

INSIDE = "ANTIPHON_TEST_NAMESPACE" in os.environ
_SETUP = """set -e
ip link set lo up
ip link add near type veth peer name far
ip address add 192.0.2.1/24 dev near
ip link set near up
ip link set far up
ip route add default dev near
exec "$@"
"""


def run_inside(*arguments):
    """Runs Python with these arguments in a new namespace. Models must be in the cache."""
    command = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        _SETUP,
        "sh",
        sys.executable,
        "-P",
        *map(str, arguments),
    ]
    environment = os.environ | {"ANTIPHON_TEST_NAMESPACE": "1", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(run_inside(*sys.argv[1:]))
