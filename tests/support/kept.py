"""What autograd keeps for the backward pass."""

import torch


def kept_bytes(forward, besides=()):
    """The size of the distinct storages that `forward()` saves, apart from those of the tensors `besides`."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    known = {tensor.untyped_storage().data_ptr() for tensor in besides}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in known)
