"""The `torch.tpu.optimizers` module, with TorchTPU's names."""

from deferfuse.tpu.optimizers.functional import AdamW, Muon, Optimizer, Sgd
from deferfuse.tpu.optimizers.trainer import SingleTraceTrainer

__all__ = ["AdamW", "Muon", "Optimizer", "Sgd", "SingleTraceTrainer"]
