"""Hosts in network namespaces of their own, named as a stock Ubuntu names itself.

They reach each other through a bridge on the first, and nothing else.
"""

import shutil
import subprocess
from dataclasses import dataclass

import pytest

from tests.helpers import ROOT

HEAD = "10.77.0.1"


@dataclass
class Host:
    name: str
    address: str
    holder: subprocess.Popen

    @property
    def prefix(self):
        """Put before a command, this runs it on the host."""
        return [
            "nsenter",
            f"--target={self.holder.pid}",
            "--net",
            "--uts",
            "--mount",
            f"--wd={ROOT}",
        ]

    def shell(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)


class Network:
    def __init__(self, folder):
        tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
        if not tools or subprocess.run(["unshare", "-mnu", "true"], capture_output=True).returncode:
            pytest.skip("needs `ip`, and the right to make network and mount namespaces")
        self.folder, self.hosts = folder, []
        self.head = self.add_host()

    def add_host(self):
        number = len(self.hosts) + 1
        holder = subprocess.Popen(
            ["unshare", "-mnu", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        holder.stdout.readline()
        host = Host(f"node{number}", f"10.77.0.{number}", holder)
        self.hosts.append(host)
        names = self.folder / f"{host.name}.hosts"
        names.write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n")
        if number == 1:
            host.shell("ip link add eth0 address 02:00:00:00:00:01 type bridge")
        else:
            names.write_text(f"{names.read_text()}{HEAD} node1\n")
            self.head.shell(
                f"ip link add {host.name} type veth peer name eth0 netns {holder.pid};"
                f"ip link set {host.name} master eth0 up"
            )
        host.shell(
            f"echo {host.name} > /proc/sys/kernel/hostname; mount --bind '{names}' /etc/hosts;"
            f"ip address add {host.address}/24 dev eth0; ip link set eth0 up; ip link set lo up"
        )
        return host

    def cut(self, host):
        """Packets vanish, and neither side is told."""
        self.head.shell(f"ip link set {host.name} nomaster")

    def close(self):
        for host in self.hosts:
            host.holder.communicate()


def without_named_interfaces(environment):
    return {name: value for name, value in environment.items() if "SOCKET_IFNAME" not in name}
