"""The chat API separates a model's reasoning from its answer."""

import pytest
import transformers

from support import models, sampling, server
from support.releases import NEWEST

pytestmark = [pytest.mark.engine, pytest.mark.nightly(also_in_ci=[NEWEST])]


def test_what_precedes_the_end_of_thinking_is_the_reasoning(tmp_path):
    model = models.tiny("llama", tmp_path)
    letters = sampling.tokenizer(tmp_path / "letters", models.VOCAB - 2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(letters)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{{ messages[0]['content'] }}<think>"
    tokenizer.save_pretrained(model)
    end = tokenizer.convert_tokens_to_ids("</think>")
    request = dict(messages=[dict(role="user", content=sampling.text(5, 6))], max_tokens=12)
    request |= dict(allowed_token_ids=[7, 8, 9, end], n=8, temperature=2, seed=0)
    with server.forked(model, "--reasoning-parser", "deepseek_r1") as http:
        response = http.post("/v1/chat/completions", json=request | dict(return_token_ids=True))
    found, expected = [], []
    for choice in response.raise_for_status().json()["choices"]:
        found.append([choice["message"][part] or "" for part in ("reasoning", "content")])
        expected.append(list(tokenizer.decode(choice["token_ids"]).partition("</think>")[::2]))
    assert found == expected
    assert any(map(all, found))
