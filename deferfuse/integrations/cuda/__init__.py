"""Makes `cuda` mean the device, in a process that `deferfuse run` has started."""

from deferfuse.integrations.cuda import functions, kernels, probes, strings, transformers


def install(packages: list[str]) -> None:
    """`packages` are told that there is CUDA, as the user's own code is."""
    strings.install()
    functions.install()
    probes.install(packages)
    kernels.install()
    transformers.install()
