"""What `import torch` calls. It is outside the package, since importing that takes the device."""

import os
import warnings


def autoload() -> None:
    try:
        import torch

        # With two accelerators registered, a backward pass on the other one fails inside PyTorch.
        other = torch.accelerator.current_accelerator(check_available=True)
        if other is None or os.environ.get("DEFERFUSE_PLATFORM", "").strip():
            import deferfuse  # noqa: F401
    except Exception as error:
        warnings.warn(f"deferfuse could not register the tpu device: {error!r}", stacklevel=2)
