"""What a container's command runs in: an image that the Dockerfile built, or this checkout standing in for one."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tests.cluster.support.network import NODE_IP
from tests.cluster.support.programs import ROOT

# No image has a user with this id.
USER_ID = 54321
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"]
_PACED = ROOT / "tests/support/paced"


@dataclass(frozen=True)
class Image:
    folders: dict
    """By where a container sees them."""
    env: dict
    user: int
    privileges: tuple = ()

    @classmethod
    def built(cls, root, config):
        folders = {name: root / name[1:] for name in [*_SYSTEM, "/opt"]} | {"/sys": "/sys", "/paced": _PACED}
        env = dict(variable.split("=", 1) for variable in config["Env"]) | {"PYTHONPATH": "/paced"}
        return cls(folders, env, int(config["User"].partition(":")[0]))

    def with_sources(self, folder):
        """Another version of Baton, on this one's packages."""
        parts = [folder, folder / "cli", *folder.glob("services/*")]
        path = [*(f"/sources/{part.relative_to(folder)}" for part in parts), self.env["PYTHONPATH"]]
        env = self.env | {"PYTHONPATH": os.pathsep.join(path), "NO_PROXY": NODE_IP}  # release 0.1 would use the proxy
        return replace(self, folders=self.folders | {"/sources": folder}, env=env)


CHECKOUT = Image(
    {str(folder): folder for folder in [*_SYSTEM, "/sys", sys.base_prefix, sys.prefix, ROOT, *filter(None, sys.path)]},
    {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTHONPATH": str(_PACED)},
    USER_ID,
    ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),  # the checkout may be private
)
