"""Ray Serve and Ray Data, each with a model on the device."""

import sys

import numpy as np
import torch

from tests.distributed.ranks import ROOT

sys.path.append(str(ROOT / "examples/distributed"))

import local_ray

ROWS = np.arange(48, dtype=np.float32).reshape(12, 4) / 48


def model_on(device):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.GELU()).to(device)


class Predictor:
    def __init__(self):
        torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
        self.model = model_on("tpu")

    def __call__(self, batch):
        import deferfuse

        scores = self.model(torch.tensor(batch["data"], device="tpu")).detach().cpu().numpy()
        assert deferfuse.stats().launches and not deferfuse.stats().fallbacks
        return {"data": scores}


class Server(Predictor):
    async def __call__(self, request):
        return super().__call__(await request.json())["data"].tolist()


def serve():
    import requests
    from ray import serve

    serve.start(http_options={"host": "127.0.0.1"})
    serve.run(serve.deployment(Server, ray_actor_options={"resources": {"TPU": 1}}).bind())
    answer = requests.post("http://127.0.0.1:8000/", json={"data": ROWS.tolist()})
    serve.shutdown()
    return answer.json()


def feed():
    import ray

    ray.data.DataContext.get_current().execution_options.preserve_order = True
    scored = ray.data.from_numpy(ROWS).map_batches(
        Predictor, batch_size=4, compute=ray.data.ActorPoolStrategy(size=1), resources={"TPU": 1}
    )
    batches = [each["data"] for each in scored.iter_torch_batches(batch_size=6, device="tpu")]
    assert batches[0].device.type == "tpu"
    return torch.cat(batches).tolist()


if __name__ == "__main__":
    local_ray.start(4, 4)
    found = torch.tensor(globals()[sys.argv[1]]())
    torch.testing.assert_close(found, model_on("cpu")(torch.tensor(ROWS)))
