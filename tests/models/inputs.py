"""Made-up batches for each kind of task. A batch with labels makes its model return a loss."""

import torch

BATCH, LENGTH = 2, 12


def _tokens(config, length=LENGTH):
    # The lowest ids are the special tokens.
    return torch.randint(4, config.vocab_size, (BATCH, length))


def _padding_mask(length=LENGTH):
    mask = torch.ones(BATCH, length, dtype=torch.int64)
    mask[1, -length // 4 :] = 0
    return mask


def _pixels(config):
    side = getattr(config, "image_size", 224)
    return torch.randn(BATCH, 3, side, side)


def text(config):
    tokens, mask = _tokens(config), _padding_mask()
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def translation(config):
    return {**text(config), "labels": _tokens(config, 7)}


def spectrogram(config):
    features = torch.randn(BATCH, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, "labels": _tokens(config, 7)}


def waveform(config):
    return {
        "input_values": torch.randn(BATCH, 800),
        "attention_mask": _padding_mask(800),
        "labels": _tokens(config, 5),
    }


def image(config):
    return {"pixel_values": _pixels(config), "labels": torch.randint(config.num_labels, (BATCH,))}


def resized_image(config):
    """Of another size than the model's own, so that it interpolates its position embeddings."""
    return {**image(config), "pixel_values": torch.randn(BATCH, 3, 48, 40)}


def captioned_image(config):
    return {
        "pixel_values": _pixels(config.vision_config),
        "input_ids": _tokens(config.text_config),
        "attention_mask": _padding_mask(),
        "return_loss": True,
    }


def boxed_image(config):
    labels = [
        {
            "class_labels": torch.randint(config.num_labels, (count,)),
            "boxes": torch.rand(count, 4) / 2 + 0.2,
        }
        for count in (2, 3)
    ]
    return {"pixel_values": _pixels(config), "labels": labels}
