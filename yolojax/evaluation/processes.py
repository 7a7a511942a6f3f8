"""Pooling results among the processes of a `jax.distributed` job."""

import json
from typing import Any

import numpy as np
from jax.experimental import multihost_utils


def from_every_process(own: Any) -> list[Any]:
    """Every process's value, in their order. All must call this, with values of JSON's types."""
    text = np.frombuffer(json.dumps(own).encode(), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(text)))
    texts = multihost_utils.process_allgather(np.pad(text, (0, lengths.max() - len(text))))
    return [json.loads(each[:length].tobytes()) for each, length in zip(texts, lengths, strict=True)]
