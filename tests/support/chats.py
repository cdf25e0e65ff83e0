"""Conversations and chat tokenizers, made from text that every Python has."""

import json
import random
from pydoc_data.topics import topics

import transformers
from tokenizers import ByteLevelBPETokenizer

WORDS = " ".join(topics.values()).split()
TURN = "'<|im_start|>' + m.role + '\\n'"
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
CHATML = (
    "{% for m in messages %}{{ TURN + m.content + '<|im_end|>\\n' }}{% endfor %}".replace("TURN", TURN)
    + PROMPT
)
WITH_MARKS = (
    "{% for m in messages %}{{ TURN }}{% if m.role == 'assistant' %}{% generation %}{{ m.content + '<|im_end|>' }}"
    "{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
).replace("TURN", TURN) + PROMPT


def chat_tokenizer(folder, template=CHATML, eos="<|im_end|>"):
    bpe, special = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator(WORDS[:9000], vocab_size=400, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token=eos, bos_token=special[0]
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(*texts, system=None):
    said = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + said


def some_chats(count, most_words=12):
    """Of one to three exchanges, with answers of very unequal length."""
    draw = random.Random(0)

    def text(words):
        return " ".join(WORDS[(first := draw.randrange(9000)) : first + words])[: 5 * words] + draw.choice(
            [".", " é 数🙂"]
        )

    return [
        turns(
            *(
                text(n)
                for _ in range(draw.choice([1, 1, 2, 3]))
                for n in (2, draw.choice([1, 1, most_words]))
            ),
            system=text(2) if draw.random() < 0.3 else None,
        )
        for _ in range(count)
    ]


def write_chats(path, chats):
    records = (chat if isinstance(chat, dict) else {"messages": chat} for chat in chats)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path
