"""Trainers in processes of their own, and the live engines that they update."""

import json
import multiprocessing
import os
import signal
import threading
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch

from support import engines, models, server
from vllm_fl.weight_transfer.trainer.clients import client_for

# Long enough to fill blocks of the prefix cache.
PROMPTS = models.random_prompts(5, 70)
STEPS = 8
UV = Path(__file__).parents[2] / ".venvs" / "uv" / "bin"
BYPASS = "support.bypass.Bypass"
FORK = multiprocessing.get_context("fork")


def trained(model, seed):
    """The checkpoint in transformers, with every weight changed."""
    reference = models.Reference(model)
    generator = torch.Generator().manual_seed(seed)
    for parameter in reference.model.parameters():
        parameter.data += torch.randn(parameter.shape, generator=generator) * parameter.data.std()
    return reference


def shared_buffers():
    """The senders' buffers that this process or one of its descendants holds."""
    import psutil

    found = []
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        folder = Path(f"/proc/{process.pid}")
        try:
            found += (folder / "maps").read_text().splitlines()
            found += [os.path.realpath(file) for file in (folder / "fd").iterdir()]
        except OSError:
            continue
    return [line for line in found if "vllm-fl-weights" in line]


@dataclass
class Outcome:
    value: object = None
    error: str | None = None
    """What the trainer raised."""

    engine_errors: list = field(default_factory=list)
    """What the calls that it made of an LLM raised."""


class RemoteLLM:
    """The trainer's handle on an LLM of the test process, as a Ray actor's would be."""

    def __init__(self, pipe, llm):
        self._pipe, self._llm = pipe, llm

    def __getattr__(self, name):
        getattr(self._llm, name)
        return partial(self._call, name)

    def _call(self, name, *args):
        self._pipe.send((name, args))
        if error := self._pipe.recv():
            raise RuntimeError(error)


def run(trainer, target, until_engine_fails=False):
    """Run ``trainer(engine)`` in a child, and make the calls that it asks of an LLM."""
    pipe, childs = FORK.Pipe()

    def main():
        torch.set_num_threads(1)
        try:
            value = trainer(target if isinstance(target, str) else RemoteLLM(childs, target))
            childs.send((None, (value, None)))
        except BaseException as error:
            traceback.print_exc()
            childs.send((None, (None, f"{type(error).__name__}: {error}")))

    process, outcome = FORK.Process(target=main), Outcome()
    process.start()
    childs.close()
    try:
        while not (until_engine_fails and outcome.engine_errors):
            name, args = pipe.recv()
            if name is None:
                outcome.value, outcome.error = args
                break
            try:
                getattr(target, name)(*args)
            except Exception as error:
                outcome.engine_errors.append(str(error))
                pipe.send(str(error))
            else:
                pipe.send(None)
    except (EOFError, ConnectionError):
        outcome.error = "killed"
    finally:
        process.kill()
        process.join()
    return outcome


def halfway(weights, action):
    for index, weight in enumerate(weights.items()):
        if index == len(weights) // 2:
            action()
        yield weight


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@contextmanager
def meanwhile(function, *args):
    """The way a trainer calls the engine while it broadcasts."""
    errors = []

    def call():
        try:
            function(*args)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=call)
    thread.start()
    try:
        yield
    finally:
        thread.join()
    if errors:
        raise errors[0]


class Refused(Exception):
    """The engine failed a request."""


@dataclass
class Live:
    model: str
    backend: str
    workers: int
    target: object
    """An LLM, or a server's URL."""

    def __post_init__(self):
        self.client = client_for(self.target, timeout=120)

    def tokens(self):
        if isinstance(self.target, str):
            return [self._complete(prompt) for prompt in PROMPTS]
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, detokenize=False)
        outputs = [r.outputs[0] for r in engines.generate(self.target, PROMPTS, params)]
        for output in outputs:
            if output.finish_reason == "error":
                assert not output.token_ids
                raise Refused(output.stop_reason)
        return [list(output.token_ids) for output in outputs]

    def sender(self, engine, **options):
        from vllm_fl.weight_transfer import CollectiveSender, IPCSender

        options.setdefault("buffer_size", 20_000)  # less than the largest tensor
        if "ipc" in self.backend:
            return IPCSender(engine, **options)
        return CollectiveSender(engine, **{"world_size": self.workers + 1} | options)

    def _complete(self, prompt):
        body = dict(prompt=prompt, max_tokens=STEPS, temperature=0, ignore_eos=True)
        data = json.dumps(body | {"return_token_ids": True}).encode()
        headers = {"Content-Type": "application/json"}
        try:
            with urlopen(Request(f"{self.target}/v1/completions", data, headers)) as response:
                return json.load(response)["choices"][0]["token_ids"]
        except HTTPError as error:
            raise Refused(f"{error.code} {error.read().decode()}") from None


@contextmanager
def live(model, route, backend, workers, *options):
    """``route`` is ``llm``, ``http`` or ``spawned``: a server started as a user starts one."""
    if route == "llm":
        with engines.running_tiny(
            model,
            max_model_len=256,
            tensor_parallel_size=workers,
            weight_transfer_config={"backend": backend},
            worker_extension_cls=BYPASS,
        ) as llm:
            yield Live(model, backend, workers, llm)
        return
    arguments = [
        *("--dtype=float32", "--max-model-len=256", f"--tensor-parallel-size={workers}"),
        f"--worker-extension-cls={BYPASS}",
        *options,  # these override the above
    ]
    if find_spec("vllm.config.weight_transfer"):
        arguments.append(f"--weight-transfer-config={json.dumps({'backend': backend})}")
    # /server_info, which TRL reads, runs uv.
    variables = dict(VLLM_SERVER_DEV_MODE="1", PATH=f"{os.environ['PATH']}{os.pathsep}{UV}")
    with server.forked(model, *arguments, afresh=route != "http", **variables) as http:
        yield Live(model, backend, workers, f"http://127.0.0.1:{http.base_url.port}")


def add_tokenizer(folder, words=()):
    """A server answers with text, so it needs one."""
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from tokenizers.pre_tokenizers import WhitespaceSplit
    from transformers import PreTrainedTokenizerFast

    names = [*(f"w{n}" for n in range(models.VOCAB - len(words))), *words]
    tokenizer = Tokenizer(WordLevel({name: n for n, name in enumerate(names)}, unk_token="w0"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def health(url):
    """The status, or ``None`` where none comes soon."""
    try:
        with urlopen(f"{url}/health", timeout=3) as response:
            return response.status
    except OSError as error:
        return getattr(error, "code", None)
