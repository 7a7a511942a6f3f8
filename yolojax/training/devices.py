"""Data-parallel training: every device holds the whole model and a share of each batch."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class DataParallel:
    """Over all devices of all processes, or on one host as many as divide the batch."""

    def __init__(self, batch_size: int) -> None:
        devices = jax.devices()
        if jax.process_count() > 1 and batch_size % len(devices):
            raise ValueError(
                f"batch_size is {batch_size}, but must be a multiple of the {len(devices)} devices."
            )
        self.devices = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
        self._mesh = Mesh(np.array(devices[: self.devices]), "batch")

    def replicated(self, tree: Any) -> Any:
        """A copy on every device, which a step may overwrite."""
        whole = NamedSharding(self._mesh, PartitionSpec())
        return jax.tree.map(lambda array: jax.device_put(array, whole, may_alias=False), local_copy(tree))

    def sharded(self, batch: Any) -> Any:
        """The global batch, from this process's rows of it."""
        return jax.make_array_from_process_local_data(
            NamedSharding(self._mesh, PartitionSpec("batch")), batch
        )


def wait_for_all_processes() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("yolojax")


def local_copy(tree: Any) -> Any:
    """Replicated arrays as ordinary ones of this process, which outlive the next step."""

    def copy(array: Any) -> Any:
        own = array.addressable_data(0) if isinstance(array, jax.Array) else array
        if jax.dtypes.issubdtype(own.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(copy(jax.random.key_data(own)), impl=jax.random.key_impl(own))
        return jax.device_put(np.array(own))

    return jax.tree.map(copy, tree)
