"""A Llama checkpoint in llama.cpp: writes it as GGUF, and decodes batches greedily."""

import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors.torch import load_file

MOST_TOKENS = 8192


def write_gguf(checkpoint, file, kind):
    """``kind`` is the type of the layers' matrices. The embedding stays bfloat16, as ours does."""
    config = json.loads(Path(checkpoint, "config.json").read_text())
    heads = dict(q_proj=config["num_attention_heads"], k_proj=config["num_key_value_heads"])
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(Path(checkpoint, "model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        stored = "F32" if tensor.ndim == 1 else kind if "_proj" in name else "BF16"
        stored = gguf.GGMLQuantizationType[stored]
        data = gguf.quants.quantize(tensor.float().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return config["vocab_size"]


@llama_cpp.llama_log_callback
def _silence(level, text, data):
    pass


class Model:
    def __init__(self, checkpoint, file, kind, threads):
        self.vocabulary = write_gguf(checkpoint, file, kind)
        llama_cpp.llama_log_set(_silence, None)
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        self.model = llama_cpp.llama_model_load_from_file(bytes(file), options)
        self.threads, self.contexts = threads, {}
        self.batch = llama_cpp.llama_batch_init(MOST_TOKENS, 0, 1)

    def context(self, sequences):
        """The llama.cpp context for this batch size, which is made on first use."""
        if sequences not in self.contexts:
            options = llama_cpp.llama_context_default_params()
            options.n_ctx = options.n_batch = max(2048, 128 * sequences)
            options.n_seq_max = sequences
            options.n_threads = options.n_threads_batch = self.threads
            self.contexts[sequences] = llama_cpp.llama_init_from_model(self.model, options)
        return self.contexts[sequences]

    def generate(self, requests):
        """The requests are ``(prompt, count)``, all with the same count."""
        context = self.context(len(requests))
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        tokens, done = [list(prompt) for prompt, _ in requests], [0] * len(requests)
        for _ in range(requests[0][1]):
            batch, row, ends = self.batch, 0, []
            for sequence, known in enumerate(tokens):
                for place in range(done[sequence], len(known)):
                    batch.token[row], batch.pos[row] = known[place], place
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                    batch.logits[row] = place == len(known) - 1
                    row += 1
                done[sequence] = len(known)
                ends.append(row - 1)
            batch.n_tokens = row
            if status := llama_cpp.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for known, end in zip(tokens, ends, strict=True):
                logits = llama_cpp.llama_get_logits_ith(context, end)
                known.append(int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax()))
        return [known[len(prompt) :] for known, (prompt, _) in zip(tokens, requests, strict=True)]

    def close(self):
        for context in self.contexts.values():
            llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(self.model)
