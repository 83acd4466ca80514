"""The back end in plain PyTorch. It runs on any device, and is the oracle for the others."""

from shoal_kernels.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
