"""The tokenizer and the chat template that the small checkpoints share."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

# As in Qwen and GLM, the embedding has more rows than the tokenizer has tokens.
VOCAB_SIZE = 416
TEXT_TOKENS = 400
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
END_OF_TEXT, _, END_OF_TURN = range(TEXT_TOKENS, TEXT_TOKENS + len(SPECIAL_TOKENS))
WORD_PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TOKENIZER_CORPUS = (
    "The system asks the user a question and the assistant writes an answer. "
    "A small model reads the tokens in order, remembers what it has seen, and then "
    "chooses the next one. Rivers run through the northern valley towards the harbour, "
    "where three old boats wait for better weather. Nothing here has any meaning: these "
    "sentences only give the trainer some common English letters to merge into words."
)


def build_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TEXT_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TOKENIZER_CORPUS], trainer)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    assert tokenizer.token_to_id(SPECIAL_TOKENS[0]) == END_OF_TEXT
    return tokenizer


def printable_token_ids(tokenizer: Tokenizer) -> list[int]:
    pieces = tokenizer.decode_batch([[token] for token in range(TEXT_TOKENS)])
    return [token for token, text in enumerate(pieces) if text.isascii() and text.isprintable()]
