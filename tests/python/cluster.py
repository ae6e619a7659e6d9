"""Servers that save, for the tests of restores and exports."""

import json
import math
import shutil

import safetensors.torch

import gradpool

from support import GRADPOOL, reserve_ports, run


class Cluster:
    """Servers in this process, which come back at the same addresses."""

    def __init__(self, folder, shards):
        self.folder = folder
        self._ports, self.addresses = reserve_ports(shards)
        self.start()

    def start(self):
        options = {"data_dir": self.folder, "checkpoint_every": math.inf, "shards": self.addresses}
        self._servers = [
            gradpool.Server(address, shard=shard, **options)
            for shard, address in enumerate(self.addresses)
        ]

    def stop(self):
        for server in self._servers:
            server.close()

    def go_back_to(self, tag):
        """As after a crash, which would have written no later checkpoint."""
        self.stop()
        for path in sorted(self.folder.glob("checkpoint-*"), reverse=True):
            manifest = path / "manifest.json"
            if manifest.exists() and json.loads(manifest.read_text())["tag"] == tag:
                break
            shutil.rmtree(path)
        self.start()

    def restore_from(self, sample):
        self.stop()
        shutil.rmtree(self.folder)
        shutil.copytree(sample, self.folder)
        self.start()

    def export(self, *flags):
        out = self.folder.parent / "out.safetensors"
        run(*GRADPOOL, "export", self.folder, out, *flags)
        return safetensors.torch.load_file(out)

    def close(self):
        self.stop()
        for port in self._ports:
            port.close()
