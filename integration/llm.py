"""The llm workload: a Llama of 3 billion seeded random bf16 weights, and a zeroed 2 GiB cache.

It prints `ready`, then answers each line on standard input: `result` with one greedy token and
anything else with sixteen, as `ok` and the tokens if they are those that it gave before.
`mutate N` first draws new values for N percent of the weights. An argument gives the MiB of GPU
memory to fill, with further weights that the model does not use.
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

CACHE_BYTES = 2 << 30
PROMPT = list(range(100, 132))


def build_model() -> LlamaForCausalLM:
    # It compiles kernels as it runs, which now and then crashes under a forward-compatibility libcuda.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=28,
        num_attention_heads=24,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(config).eval()


def decode(model: LlamaForCausalLM, count: int) -> list[int]:
    tokens: list[int] = []
    step, past = PROMPT, None
    with torch.inference_mode():
        while len(tokens) < count:
            output = model(torch.tensor([step], device="cuda"), past_key_values=past, use_cache=True)
            step, past = [int(output.logits[0, -1].argmax())], output.past_key_values
            tokens += step
    return tokens


def mutate(model: LlamaForCausalLM, percent: int) -> None:
    parameters = list(model.parameters())
    remaining = sum(parameter.numel() for parameter in parameters) * percent // 100
    for parameter in reversed(parameters):
        if parameter.dim() == 2:
            part = parameter.detach().view(-1)[:remaining]
            part.normal_(std=0.02)
            remaining -= part.numel()


def main() -> None:
    model = build_model()
    cache = torch.zeros(CACHE_BYTES, dtype=torch.uint8, device="cuda")
    spare_bytes = max(0, (int(sys.argv[1]) << 20) - torch.cuda.memory_allocated()) if sys.argv[1:] else 0
    spare = torch.empty(spare_bytes // 8 * 4, device="cuda").normal_(std=0.02).view(torch.int64)
    spare_sum = int(spare.sum())
    expected = decode(model, 16)
    print("ready", flush=True)
    for line in sys.stdin:
        if line.startswith("mutate"):
            mutate(model, int(line.split()[1]))
            expected = decode(model, len(expected))
        tokens = decode(model, 1 if line.strip() == "result" else len(expected))
        intact = tokens == expected[: len(tokens)] and not cache.any() and int(spare.sum()) == spare_sum
        print("ok" if intact else "corrupt", *tokens, flush=True)


if __name__ == "__main__":
    main()
