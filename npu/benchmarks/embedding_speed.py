"""Embeds paragraphs of mixed length with all-MiniLM-L6-v2, in turns with sentence-transformers and ONNX Runtime.

Every side tokenises, runs and pools. Needs `pip install sentence-transformers onnxruntime`.
"""

import argparse
import pydoc_data.topics
import random
import time
from collections.abc import Callable

import huggingface_hub
import numpy as np
import numpy.typing as npt
import onnxruntime
import sentence_transformers
import torch

from treadle import LLM
from treadle.runtime.placement import threads_for

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH = 32  # The default of sentence-transformers.

Vectors = npt.NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]


def paragraphs(count: int) -> list[str]:
    """From 10 to 150 words of Python's reference manual."""
    words = [word for word in " ".join(pydoc_data.topics.topics.values()).split() if word.rstrip(".,").isalpha()]
    draw = random.Random(0)
    starts = (draw.randrange(len(words) - 150) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(10, 150)]) for start in starts]


def onnx_peer(model: sentence_transformers.SentenceTransformer, threads: int) -> Embed:
    """As the ONNX back end of sentence-transformers runs it: in padded batches, sorted by length."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    file = huggingface_hub.hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def embed(texts: list[str]) -> Vectors:
        order, rows = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), BATCH):
            batch = [texts[index] for index in order[start : start + BATCH]]
            inputs = model.tokenizer(batch, padding=True, truncation=True, return_tensors="np")
            sums = np.einsum("btw,bt->bw", session.run(None, dict(inputs))[0], inputs["attention_mask"].astype("f"))
            rows.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        vectors: Vectors = np.concatenate(rows)[np.argsort(order)]
        return vectors

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paragraphs", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=threads_for(None))
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    llm, texts = LLM(MODEL, threads=flags.threads), paragraphs(flags.paragraphs)
    peer = sentence_transformers.SentenceTransformer(MODEL, device="cpu")
    sides: dict[str, Embed] = {
        "Treadle, int8": lambda texts: llm.embed(texts).numpy(),
        "sentence-transformers": lambda texts: np.asarray(peer.encode(texts, batch_size=BATCH)),
        "ONNX Runtime": onnx_peer(peer, flags.threads),
    }
    # Each side meets the whole list, which it may sort. The turns are in both orders, and each side's best counts.
    seconds, vectors = dict.fromkeys(sides, float("inf")), {}
    for embed in sides.values():
        embed(texts[:8])
    for name in [*sides, *reversed(sides)]:
        start = time.perf_counter()
        vectors[name] = sides[name](texts)
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    tokens = sum(min(len(llm.encode(text)), llm.max_context) for text in texts)
    print(f"{len(texts)} paragraphs, {tokens} tokens, {flags.threads} threads\n")
    print("| | Paragraphs/s | Treadle's lead | Least cosine to sentence-transformers |\n|---|---|---|---|")
    for name, took in seconds.items():
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(1).min()
        print(f"| {name} | {len(texts) / took:.0f} | {took / seconds['Treadle, int8']:.2f} | {cosine:.5f} |")


if __name__ == "__main__":
    main()
