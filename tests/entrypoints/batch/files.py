"""A tiny model that reads text, and the files of its jobs."""

import json

from tokenizers import Tokenizer, decoders, models

from tests.support import tiny_models

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "page_size": 8, "max_model_len": 96}


def write_model(folder):
    """A token for each letter. The stored job in `format_1` belongs to this very model."""
    tiny_models.write_model(folder, "llama")
    letters = [*map(chr, range(32, 127)), *map(chr, range(192, 305))]
    vocabulary = {text: i for i, text in enumerate(["<unk>", "<s>", "</s>", *letters])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny_models.TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "</s>"}))
    return folder


def flags_of(options):
    return [word for k, v in options.items() for word in (f"--{k.replace('_', '-')}", str(v))]


def sample_rows(count, max_tokens=6):
    """Of all four kinds, with ids and without, seeded and not."""
    rows = []
    for i in range(count):
        text = f"é {i}"
        body = {"prompt": text} if i % 2 else {"messages": [{"role": "user", "content": text}]}
        body |= {"max_tokens": max_tokens + i % 5} | ({"seed": i} if i % 3 == 0 else {})
        url = "/v1/completions" if i % 2 else "/v1/chat/completions"
        row = {"method": "POST", "url": url, "body": body} if i % 4 < 2 else body
        rows.append(row | ({"custom_id": f"r{i}"} if i % 5 else {}))
    return rows


def jsonl(rows):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def lines_of(path):
    """In no order of their own, since rows are written as they finish."""
    return sorted(path.read_bytes().splitlines(keepends=True))


def rows_of(path):
    """In the order of the input."""
    return sorted(map(json.loads, lines_of(path)), key=lambda r: int(r["id"].rpartition("_")[2]))


def text_of(row):
    (choice,) = row["response"]["body"]["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]
