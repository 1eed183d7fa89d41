"""vLLM's own examples of RLHF over HTTP, from the sdist of the release, update a CPU server."""

import ast
import re
from contextlib import ExitStack
from importlib.metadata import version

import pytest
import torch
from transformers import AutoTokenizer

from support import models, processes, published, trainers
from support.server import free_port

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.20")]

PROMPTS = [
    "Hello, my name is",
    "The president of the United States is",
    "The capital of France is",
    "The future of AI is",
]
TOKENS = 32

DEVICE = {
    r'f?"cuda:[^"]*"': '"cpu"',
    r"torch\.accelerator\.set_device_index\(\w+\)": "pass",
    r'"--device-ids",\s*SERVER_DEVICE_IDS,': "",
    r'"--quantization",\s*"fp8",': "",
}


@pytest.fixture(scope="module")
def recital(tmp_path_factory):
    """A model that knows an answer to each prompt by heart, and so gives it in bfloat16 too."""
    folder = models.tiny("llama", tmp_path_factory.mktemp("recital"), initializer_range=0.02)
    trainers.add_tokenizer(folder, sorted({word for text in PROMPTS for word in text.split()}))
    tokenizer, reference = AutoTokenizer.from_pretrained(folder), models.Reference(folder)
    prompts = tokenizer(PROMPTS).input_ids
    answers = torch.arange(10, 10 + len(prompts) * TOKENS).view(-1, TOKENS).tolist()
    rows = [torch.tensor(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(reference.model.parameters(), lr=0.01)
    for _ in range(80):
        optimizer.zero_grad()
        reference.model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
    assert reference.greedy(prompts, TOKENS) == answers
    reference.model.save_pretrained(folder)
    return folder, [tokenizer.decode(answer).split() for answer in answers]


def adapted(text, model, port):
    """Another device and model. It also stays on loopback, at a port that is ours."""
    address = {
        r"\b8000\b": str(port),
        "localhost": "127.0.0.1",
        '"--port",': r'"--host=127.0.0.1", \g<0>',
    }
    for old, new in (DEVICE | address | {'"facebook/opt-125m"': repr(model)}).items():
        text = re.sub(old, new, text)
    return text


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("nccl", marks=pytest.mark.nightly(also_in_ci=["0.20.2"])),
        pytest.param("ipc", marks=pytest.mark.nightly),
    ],
)
def test_the_example_updates_a_server(backend, recital, tmp_path):
    model, answers = recital
    text = published.source("vllm", version("vllm"), f"examples/rl/rlhf_http_{backend}.py")
    with ExitStack() as stack:
        port = free_port()
        if "def start_vllm_server" not in text:
            options = "--enforce-eager", "--load-format=dummy"
            live = stack.enter_context(trainers.live(model, "http", backend, 1, *options))
            port = live.target.rpartition(":")[2]
        (tmp_path / "example.py").write_text(adapted(text, model, port))
        process = processes.python("example.py", cwd=tmp_path)

    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    printed = re.findall(r"^Generated text: (.*)$", process.stdout, re.MULTILINE)
    texts = [ast.literal_eval(line).split() for line in printed]
    assert texts[len(PROMPTS) :] == answers != texts[: len(PROMPTS)]
