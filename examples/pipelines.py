"""Runs `transformers.pipeline(..., device="tpu")` on text, an image and speech.

Needs `pip install ".[transformers]" pillow`.
"""

import argparse
import time
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from scipy import signal

TASKS = {
    "text": ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "image": ("image-classification", "google/vit-base-patch16-224"),
    "speech": ("automatic-speech-recognition", "facebook/wav2vec2-base-960h"),
}
RATE = 16_000


def read_wave(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise ValueError(f"{path} must have 16-bit samples.")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        mono = samples.reshape(-1, file.getnchannels()).mean(1)
        return signal.resample_poly(mono, RATE, file.getframerate()).astype(np.float32)


def made_up_input(kind: str, seed: int) -> Any:
    """A sentence, a picture of the Mandelbrot set, or two seconds of a tone that rises."""
    if kind == "text":
        return ["Porting it was a pleasure.", "That took far longer than it should."][seed % 2]
    if kind == "image":
        return Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 20 + seed).convert("RGB")
    return signal.chirp(np.arange(2 * RATE) / RATE, 200 + seed, 2, 2000).astype(np.float32)


def load(device: str, kind: str, name: str) -> transformers.Pipeline:
    # Padding gives every sentence one shape, and so one executable.
    padding = {"padding": "max_length", "truncation": True, "max_length": 64}
    options = padding if kind == "text" else {}
    return transformers.pipeline(TASKS[kind][0], name, device=device, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["tpu", "cpu"], default="tpu")
    parser.add_argument("--text", help="a sentence")
    parser.add_argument("--image", type=Image.open, help="an image file")
    parser.add_argument("--speech", type=read_wave, help="a 16-bit WAV file")
    for kind, (_, name) in TASKS.items():
        parser.add_argument(f"--{kind}-model", default=name)
    options = vars(parser.parse_args())
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE

    given = {kind: options[kind] for kind in TASKS if options[kind] is not None}
    for kind, sample in (given or {kind: made_up_input(kind, 0) for kind in TASKS}).items():
        pipeline = load(options["device"], kind, options[f"{kind}_model"])
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            result = pipeline(sample)
            seconds.append(time.perf_counter() - start)
        print(f"{kind}: {result}\n  first call {seconds[0]:.2f} s, second {seconds[1]:.2f} s")


if __name__ == "__main__":
    main()
