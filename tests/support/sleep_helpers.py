"""An engine that sleeps, a trainer beside it, and a worker extension like verl's."""

import psutil
import torch
from safetensors.torch import load_file

from support import engines, fractal, logprob_checks, models

EXTENSION = dict(worker_extension_cls=f"{__name__}.Extension", enable_sleep_mode=True)
PROMPTS = models.random_prompts(1, 40, 150)


class Extension:
    def load_file(self, folder, without="nothing"):
        weights = load_file(f"{folder}/model.safetensors")
        some = [(name, x.to(self.device)) for name, x in weights.items() if without not in name]
        self.model_runner.get_model().load_weights(some)

    def reload_under_loras_names(self, folder):
        weights = load_file(f"{folder}/model.safetensors").items()
        self.reload_weights((k.replace("o_proj.", "o_proj.base_layer."), x) for k, x in weights)

    def write_in_place(self):
        for parameter in self.model_runner.get_model().parameters():
            parameter.data.copy_(torch.ones(64, 64, device=self.device))

    def copy_all_but_a_row(self, folder):
        """As an extension that writes slices by itself."""
        model, name = self.model_runner.get_model(), "model.layers.0.mlp.down_proj.weight"
        weight = load_file(f"{folder}/model.safetensors")[name].to(self.device)
        for rows in (slice(5), slice(6, None)):
            model.get_parameter(name).data[rows].copy_(weight[rows])

    def crowd(self, spare):
        """Stands for a trainer on the same chip, which leaves so many MiB; or, for None, all."""
        self.crowding = None
        torch.npu.empty_cache()
        if spare is not None:
            size = torch.npu.mem_get_info()[0] - spare * 2**20
            self.crowding = torch.empty(size, dtype=torch.int8, device=self.device)

    def fractal(self):
        return list(fractal.before_the_call)

    def held(self):
        """The bytes that it takes from others, in the eyes of the system or the allocator."""
        if self.device.type == "cpu":
            return psutil.Process().memory_info().rss
        free, total = torch.npu.mem_get_info()
        return total - free


def held(llm):
    """In MiB, by the worker that holds most."""
    return max(llm.collective_rpc("held")) / 2**20


def answers(llm, steps=6):
    requests = engines.generate(llm, PROMPTS, logprob_checks.params(steps))
    assert not [r.outputs[0].stop_reason for r in requests if r.outputs[0].finish_reason == "error"]
    return logprob_checks.answers(requests)


def refusal(llm):
    """Why each request fails."""
    outputs = [r.outputs[0] for r in engines.generate(llm, PROMPTS, logprob_checks.params(2))]
    assert [(o.finish_reason, len(o.token_ids)) for o in outputs] == [("error", 0)] * len(PROMPTS)
    (reason,) = {output.stop_reason for output in outputs}
    return reason


class Trainer(models.Reference):
    def learn(self, found, rate=0.05):
        """A step of policy gradient, in which every other answer was a good one."""
        for number, answer in enumerate(found):
            tokens = torch.tensor([answer.prompt + answer.tokens])
            labels = tokens.clone()
            labels[0, : len(answer.prompt)] = -100
            (self.model(tokens, labels=labels, use_cache=False).loss * (-1) ** number).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 10)
        torch.optim.SGD(self.model.parameters(), lr=rate).step()
        self.model.zero_grad()
