"""A pod's container, as processes: its own command, variables and mounts, as process 1 on a read-only root."""

import base64
import re
import subprocess
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import psutil

from tests.cluster.support.control_plane import PORT
from tests.cluster.support.network import NODE_IP
from tests.cluster.support.programs import WITH_PARENT, program

_CLUSTER_ENV = {
    "KUBERNETES_SERVICE_HOST": NODE_IP,
    "KUBERNETES_SERVICE_PORT": str(PORT),
    # What a Service named `baton` would set, had the chart not turned such variables off.
    "BATON_PORT": "tcp://10.96.0.9:80",
    "BATON_PORT_80_TCP_PORT": "80",
    # A proxy for the hub, which nothing within the cluster may use. Nothing listens there.
    **dict.fromkeys(["HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy"], "http://127.0.0.1:9"),
}


def writable_folder(path):
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o777)
    return path


class Container:
    def __init__(self, pod, kubelet):
        self._pod, self._kubelet, self._space, name = pod, kubelet, kubelet.space, pod["metadata"]["name"]
        (self.spec,) = pod["spec"]["containers"]
        self._folder = writable_folder(kubelet.folder / pod["metadata"]["uid"])
        self.log = self._folder / "log"
        self.log.touch()
        self._image = kubelet.pull(self.spec["image"])
        self._env = self._image.env | _CLUSTER_ENV
        for variable in self.spec.get("env", ()):
            self._env[variable["name"]] = self._value(variable)

        # bubblewrap cannot kill another user's process when it dies, but the end of a PID namespace around it does.
        self._sandbox = [*WITH_PARENT, "unshare", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._sandbox += [program("bwrap"), "--unshare-pid", "--as-pid-1", "--unshare-uts"]
        self._sandbox += ["--hostname", name, "--proc", "/proc", "--dev", "/dev", "--chdir", "/"]
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
        mounts = [
            (
                "--ro-bind" if mount.get("readOnly") else "--bind",
                self._volume(volumes[mount["name"]]),
                mount["mountPath"],
            )
            for mount in self.spec.get("volumeMounts", ())
        ]
        mounts += [("--ro-bind-try", source, target) for target, source in self._image.folders.items()]
        for kind, source, target in [*mounts, ("--ro-bind", kubelet.hosts, "/etc/hosts")]:
            self._sandbox += ["--perms", "0755", "--dir", Path(target).parent, kind, source, target]
        self._sandbox += ["--remount-ro", "/"] * self.spec["securityContext"]["readOnlyRootFilesystem"]

    def start(self):
        return self.exec([self._expand(word) for word in self.spec["command"] + self.spec.get("args", [])])

    def exec(self, command):
        user = ["setpriv", f"--reuid={self._image.user}", "--regid=0", "--clear-groups", *self._image.privileges]
        with self.log.open("a") as log:
            command = [*self._sandbox, *user, *command]
            return subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _expand(self, text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda match: self._env.get(match[1], match[0]) if match[1] else "$", text)

    def _value(self, variable):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(self._space.get("v1", "secrets", secret["name"])["data"][secret["key"]]).decode()
        if field := source.get("fieldRef"):
            return reduce(getitem, re.findall(r"[\w-]+", field["fieldPath"]), self._pod)
        return self._expand(variable.get("value", ""))

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._kubelet.claim(claim["claimName"])
        folder = writable_folder(self._folder / volume["name"])
        if "projected" in volume:  # the service account's, which the API server added
            kube = self._space.kube
            path = kube.path("v1", "serviceaccounts", self._pod["spec"]["serviceAccountName"], "token")
            (folder / "token").write_text(kube.call("POST", path, {"spec": {}})["status"]["token"])
            (folder / "ca.crt").write_text(self._space.plane.authority.read_text())
            (folder / "namespace").write_text(self._space.name)
        return folder


def send_signal(sandbox, number):
    """To the container's process 1."""
    with suppress(psutil.Error):
        for bubblewrap in psutil.Process(sandbox.pid).children():
            for process in bubblewrap.children():
                process.send_signal(number)
