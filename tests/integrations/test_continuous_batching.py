import pytest
import torch

import deferfuse
from deferfuse.backends.pjrt import client

transformers = pytest.importorskip("transformers", minversion="5.27")


@pytest.mark.smoke
def test_generate_batch_fits_its_cache_to_the_device(monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), [5, 6, 7]
    settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    expected = model.generate(torch.tensor([prompt]), settings)[0, len(prompt) :].tolist()
    monkeypatch.setattr(client, "free_memory", lambda: 2**26)
    batching = transformers.ContinuousBatchingConfig(max_batch_tokens=8, max_requests_per_batch=2)
    with model.to("tpu").continuous_batching_context_manager(
        settings, continuous_batching_config=batching
    ) as manager:
        manager.add_request(prompt)
        assert manager.get_result(timeout=300).generated_tokens == expected
        assert 2**22 < torch.accelerator.memory_allocated() < 2**26
    assert not deferfuse.stats().fallbacks
