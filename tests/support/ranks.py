"""A worker extension for tests of many ranks. vLLM drops the replies of all engines but one."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import torch

from support import logprob_checks, trainers


def ask(http, prompt, engine, steps=6):
    """One of a server's data-parallel engines."""
    body = dict(prompt=prompt, max_tokens=steps, temperature=0, ignore_eos=True, logprobs=5)
    body |= dict(return_tokens_as_token_ids=True, return_token_ids=True)
    headers = {"X-data-parallel-rank": str(engine)}
    response = http.post("/v1/completions", json=body, headers=headers)
    if response.is_error:
        raise trainers.Refused(response.text)
    (choice,) = response.json()["choices"]
    logprobs = [
        {int(token.removeprefix("token_id:")): value for token, value in step.items()}
        for step in choice["logprobs"]["top_logprobs"]
    ]
    return logprob_checks.Answer(prompt, choice["token_ids"], logprobs, 0)


class Ranks:
    def _place(self):
        from vllm.distributed import get_pp_group, get_tp_group

        from vllm_fl.compat import engine as engines

        groups = (get_pp_group(), get_tp_group())
        return [engines.index(self.vllm_config) or 0, *(group.rank_in_group for group in groups)]

    def report(self, folder):
        held = {n: len(p) for n, p in self.model_runner.get_model().named_parameters()}
        found = dict(
            pid=os.getpid(),
            place=self._place(),
            device=str(self.device),
            experts=max((n for name, n in held.items() if name.endswith("w2_weight")), default=0),
            kernels={str(c.spec): c.backend for c in self.fl_operators.manager.choices},
        )
        Path(folder, f"{os.getpid()}.json").write_text(json.dumps(found))

    def choose_with_a_skewed_clock(self):
        """Neighbouring stages and engines find different kernels faster."""
        from vllm_fl.ops.manager import current, resolve
        from vllm_fl.ops.trial import TrialResult

        is_odd = sum(self._place()[:2]) % 2

        def measure(trial):
            return TrialResult(microseconds=1 + (trial.module.endswith("reference") == is_odd))

        with patch.object(current(), "_try", measure):
            resolve("grouped_linear", torch.float32, experts=3, rows=256, columns=256)

    def fail_once(self, step, place):
        """Have one worker fail in this step of its next update, after doing the work."""
        receiver = self._fl_receiver

        def failing(*args):
            delattr(receiver, step)
            getattr(receiver, step)(*args)
            raise OSError("out of luck")

        if self._place() == json.loads(place):
            setattr(receiver, step, failing)
