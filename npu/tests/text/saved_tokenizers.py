"""Small trained tokenizers, in the forms in which transformers' versions have saved them."""

import json

import sentencepiece
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

CORPUS = ["hi there, the cat sat  on the mat.\nhi é", "a treadle is a lever  worked by the foot"] * 4
SPECIAL = ["<unk>", "<s>", "</s>"]


def old_llama(with_bos=True):
    """A normalizer puts a space before every stretch of text."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    pieces = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=pieces, show_progress=False)
    trained.train_from_iterator(CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(model["vocab"], merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    if with_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def new_llama():
    tokenizer = old_llama()
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def byte_level():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    options = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False, **options)
    # Some merges join the end of one character to the start of the next.
    tokenizer.train_from_iterator([*CORPUS, "語🙂語🙂" * 4], trainer)
    return tokenizer


def with_both_ends():
    tokenizer = byte_level()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


def save(folder, tokenizer, files=None, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    for name, content in {"tokenizer_config.json": usual | settings, **(files or {})}.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def save_sentencepiece(path, **options):
    with path.open("wb") as file:
        options |= {"vocab_size": 300, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=file, normalization_rule_name="identity", **options
        )
    return path
