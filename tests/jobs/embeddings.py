"""sentence-transformers, with MiniLM."""

import random

from sentence_transformers import SentenceTransformer
from sentence_transformers.util import batch_to_device, cos_sim

from tests.jobs.texts import texts
from tests.jobs.training import train

_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def encode_then_train(run):
    """A corpus is encoded, and then the same model learns to match queries with passages."""
    model = SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", device=run.device, config_kwargs=_NO_DROPOUT
    )
    encoding, chance = run.steps // 6, random.Random(0)
    for step in range(encoding):
        run.report(float(abs(model.encode(texts(24, 60, step), batch_size=16)).sum()))

    def embedded(longest):
        features = model.preprocess(texts(8, longest, chance.random()))
        return model(batch_to_device(features, run.device))["sentence_embedding"]

    def loss_of_a_batch():
        return -(20 * cos_sim(embedded(12), embedded(40))).log_softmax(1).diagonal().mean()

    train(run._replace(steps=run.steps - encoding), model, loss_of_a_batch, 1e-5)
