"""Communication between ranks. Batches go over gloo, and tensors over NCCL, or gloo on a CPU."""

import ipaddress
import os
import pickle
import socket
import tempfile
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.batch import HostBatch
from serve_app.model.parallel.layout import LEADER, RankLayout

PATIENCE = timedelta(minutes=10)
"""The longest wait for another rank within a step."""
IDLE = timedelta(days=36500)


Address = str | tuple[str, int]
"""A rendezvous address: the path of a file, or a host and port."""
Order = HostBatch | tuple[int, AdapterWeights]
"""A message from the leader: a batch to run, or a slot and the LoRA adapter to load into it."""


class Meeting:
    """The `torch.distributed` rendezvous store, which rank 0 opens at its own address, `host`."""

    def __init__(self, host: str) -> None:
        self.address: Address
        self.store: dist.Store
        if ipaddress.ip_address(host).is_loopback:
            # All ranks are on one machine. A TCPStore would look its peers' names up in DNS.
            self._folder = tempfile.TemporaryDirectory(prefix="gptj-ranks-")
            self.address = f"{self._folder.name}/meeting"
            self.store = _open_store(self.address)
            return
        # Bind the socket here, since torch would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        self.address = (host, listener.getsockname()[1])
        self.store = dist.TCPStore(
            *self.address,
            is_master=True,
            timeout=PATIENCE,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


class Links:
    """One rank's `torch.distributed` process groups. A process can be only one rank."""

    def __init__(self, layout: RankLayout) -> None:
        self.layout = layout
        self._stage: dist.ProcessGroup | None = None
        self._everyone: dist.ProcessGroup | None = None

    def join(self, meeting: Meeting | Address, host: str, device: str) -> None:
        """Connect to the other ranks, and wait for all of them. `host` is this rank's address."""
        layout = self.layout
        if interface := _interface_of(host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self._meeting = meeting  # Keep the store alive: NCCL connects through it on first use.
        store = meeting.store if isinstance(meeting, Meeting) else _open_store(meeting)
        dist.init_process_group(
            "gloo", store=store, rank=layout.rank, world_size=layout.ranks, timeout=PATIENCE
        )
        if device == "cuda":
            configure_nccl()
        backend = "nccl" if device == "cuda" else "gloo"
        if layout.stages > 1:
            self._everyone = dist.new_group(timeout=PATIENCE, backend=backend)
        if layout.shards > 1:
            self._stage, _ = dist.new_subgroups(layout.shards, timeout=PATIENCE, backend=backend)

    def announce(self, order: Order) -> None:
        """Send a batch to run, or a LoRA adapter to load, from rank 0 to every other rank."""
        message = torch.frombuffer(bytearray(pickle.dumps(order)), dtype=torch.uint8)
        # The first stage, which has the highest ranks, should start first.
        for rank in range(self.layout.ranks - 1, LEADER, -1):
            dist.send(torch.tensor([len(message)]), rank)
            dist.send(message, rank)

    def next_order(self) -> Order:
        """Wait, with no timeout, for the next batch or LoRA adapter from rank 0.

        Raises if rank 0 has died.
        """
        size = torch.zeros(1, dtype=torch.int64)
        arrival = dist.irecv(size, LEADER)
        assert arrival is not None
        arrival.wait(IDLE)
        message = torch.empty(int(size), dtype=torch.uint8)
        dist.recv(message, LEADER)
        order: Order = pickle.loads(message.numpy().data)
        return order

    def reduce(self, update: Tensor) -> Tensor:
        """All-reduce a layer's output over the tensor-parallel ranks of this pipeline stage.

        Before `join` has been called, as during memory profiling, `update` is returned unchanged.
        """
        if self._stage is not None:
            update = update.contiguous()
            dist.all_reduce(update, group=self._stage)
        return update

    def receive(self, hidden: Tensor) -> Tensor:
        dist.recv(hidden, self.layout.upstream, self._everyone)
        return hidden

    def pass_on(self, hidden: Tensor) -> None:
        dist.send(hidden, self.layout.downstream, self._everyone)


def configure_nccl() -> None:
    """Turn off NCCL's transports that are known to fail, unless the user has chosen them."""
    from accelerate.utils import check_cuda_p2p_ib_support

    # NVSwitch multicast cannot be bound in many VMs and containers. NCCL 2.29 then fails to start,
    # and does not fall back to plain NVLink.
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    # Under older drivers, RTX 40 GPUs wrongly report peer-to-peer access, and NCCL then hangs.
    if not check_cuda_p2p_ib_support():
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _open_store(address: Address) -> dist.Store:
    if isinstance(address, str):
        return dist.FileStore(address)
    return dist.TCPStore(*address, timeout=PATIENCE)


def _interface_of(host: str) -> str | None:
    """Return the name of the network interface that has the address `host`.

    Unless it is told the interface, gloo listens at the host name's address, which may be on the
    wrong network.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return name
    return None
