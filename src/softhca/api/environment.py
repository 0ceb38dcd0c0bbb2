"""The environment variables that put a process on a node.

LD_PRELOAD loads the shim into the process, and three variables tell the shim to enter a node of a fabric (see
shim/node.c). PATH leads to our `ssh`. The others are what a cluster's administrator would set, unless the
user has set them.
"""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from softhca.api.folder import node_folder
from softhca.support.errors import FabricError

FABRIC_VARIABLE = "SOFTHCA_FABRIC"
NODE_VARIABLE = "SOFTHCA_NODE"
ENTER_VARIABLE = "SOFTHCA_ENTER"
COMMANDS = Path(__file__).parent.with_name("bin")
SHIM = Path(__file__).parent.with_name("libsofthca_shim.so")
# Management tools are here, and an ordinary user's PATH may not lead to them.
SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")
PRELOAD_SEPARATOR = re.compile(r"[ :]")
# AddressSanitizer stops a program if any library is loaded before its own.
ASAN_OPTION = "verify_asan_link_order=0"
LAUNCHER_VARIABLES, LOCAL_URI = "PMIX_SERVER_URI", "://127.0.0.1:"
STACK_DEFAULTS = {
    # Open MPI uses UCX only on Mellanox's adapters, and Debian's build not even there.
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_osc": "ucx,sm",
    "OMPI_MCA_pml_ucx_devices": "any",
    # The nodes share the machine's cores, and Open MPI 4 and 5 would bind a rank of each to the first one.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PDSH_RCMD_TYPE": "ssh",
    "UCX_CONFIG_DIR": "/etc/softhca",  # Each node has its own file there. See daemon/ucx_settings.py.
}


def other_preloads(base: Mapping[str, str]) -> list[str]:
    libraries = PRELOAD_SEPARATOR.split(base.get("LD_PRELOAD", ""))
    return [library for library in libraries if library and not library.endswith(SHIM.name)]


def without_separators(path: Path, folder: Path) -> str:
    """LD_PRELOAD and PATH have no way to quote a separator, so such a path is reached through a link."""
    if not PRELOAD_SEPARATOR.search(str(path)):
        return str(path)
    link = folder / path.name
    if PRELOAD_SEPARATOR.search(str(link)):
        raise FabricError("LD_PRELOAD cannot name a path with a space or colon: set TMPDIR to one without")
    with suppress(FileExistsError):
        link.symlink_to(path)
    return str(link)


def tools_path(base: Mapping[str, str]) -> str:
    folders = base.get("PATH", os.defpath).split(":")
    return ":".join(folders + [folder for folder in SYSTEM_FOLDERS if folder not in folders])


def find_tool(name: str) -> str | None:
    """Finds a program on the PATH that a node would have."""
    return shutil.which(name, path=tools_path(os.environ))


def has_own_host(folder: Path, node: str) -> bool:
    """A node that `--listen` has put on the real network has the machine's name and interfaces."""
    return (node_folder(folder, node) / "etc/hostname").exists()


def node_variables(folder: Path, node: str, base: Mapping[str, str]) -> dict[str, str]:
    commands = without_separators(COMMANDS, folder)
    asan = base.get("ASAN_OPTIONS", "")
    return {
        **{name: value for name, value in STACK_DEFAULTS.items() if name not in base},
        FABRIC_VARIABLE: str(folder),
        NODE_VARIABLE: node,
        ENTER_VARIABLE: "1",
        **({"HOSTNAME": node} if "HOSTNAME" in base and has_own_host(folder, node) else {}),
        "PATH": ":".join([commands, *(one for one in tools_path(base).split(":") if one != commands)]),
        "LD_PRELOAD": ":".join([*other_preloads(base), without_separators(SHIM, folder)]),
        "ASAN_OPTIONS": asan if ASAN_OPTION in asan else f"{ASAN_OPTION}:{asan}".rstrip(":"),
    }


def launcher_uris(base: Mapping[str, str]) -> dict[str, str]:
    """The variables in which an MPI launcher tells its ranks to call it on localhost, by the PMIx standard.

    A rank that `softhca exec` moves to another node needs an address for the localhost that it has left.
    """
    is_local = (
        name for name, uri in base.items() if name.startswith(LAUNCHER_VARIABLES) and LOCAL_URI in uri
    )
    return {name: base[name] for name in is_local} if NODE_VARIABLE in base else {}


def without_node(base: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment for a process that is on no node, and must not get the user's preloads."""
    dropped = ("LD_PRELOAD", NODE_VARIABLE, ENTER_VARIABLE)
    return {name: value for name, value in base.items() if name not in dropped}
