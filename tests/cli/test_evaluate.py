import json
import random

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import sailfin
from sailfin.integrations.transformers import text
from tests.folders import GPTQ, copy_of, edit_config, logits, sample, write_dense_model

IDS = [3 + number * 7 % 250 for number in range(150)]
TEXT = "".join(f"t{token}{' ' if token % 5 else chr(10)}" for token in IDS)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    torch.manual_seed(0)
    return write_dense_model(tmp_path_factory.mktemp("dense"), dtype=torch.float32, initializer_range=0.1)


@pytest.fixture
def evaluate(sailfin_cli, tmp_path, dense):
    def run(*options, content=TEXT, model=dense):
        (tmp_path / "text").write_bytes(content if isinstance(content, bytes) else content.encode())
        return sailfin_cli("eval", model, "--text", tmp_path / "text", *options)

    return run


def test_figures_follow_their_definitions(evaluate, dense, device):
    code, out, _ = evaluate("--quantize", "int3", "--against", dense, "--context", 100, "--device", device, "--json")
    windows = torch.tensor([IDS]).split(100, 1)
    own, reference = (
        torch.cat([logits(model, window)[0, :-1] for window in windows]).log_softmax(-1)
        for model in (sailfin.load(dense, device, quantize="int3"), sailfin.load(dense, device))
    )
    targets = torch.cat([window[0, 1:] for window in windows])
    wanted = {
        "tokens": 148,
        "context": 100,
        "perplexity": torch.nn.functional.nll_loss(own, targets).exp().item(),
        "reference_perplexity": torch.nn.functional.nll_loss(reference, targets).exp().item(),
        "kl_divergence": torch.nn.functional.kl_div(own, reference, reduction="batchmean", log_target=True).item(),
        "same_top_token": (own.argmax(-1) == reference.argmax(-1)).float().mean().item(),
    }
    assert code == 0 and json.loads(out) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("activations", ["fp8", "int8"])
def test_activations_apply_to_the_model_and_not_to_the_reference(evaluate, activations, device, tmp_path):
    edit_config(folder := copy_of(GPTQ, tmp_path), max_position_embeddings=512)
    options = ["--activations", activations, "--against", folder, "--device", device, "--dtype", "float32", "--json"]
    figures = json.loads(evaluate(*options, content=TEXT * 2, model=folder)[1])
    assert figures["tokens"] == 299 and 1e-7 < figures["kl_divergence"] < 1e-2


def test_a_model_does_not_diverge_from_itself(evaluate):
    code, out, _ = evaluate("--against", sample(GPTQ), "--max-tokens", 20, model=sample(GPTQ))
    lines = dict(map(str.strip, line.split(":")) for line in out.splitlines())
    assert (code, lines["tokens scored"], lines["KL divergence"]) == (0, "19", "0.00000")


def test_a_file_from_windows_gives_the_same_figures(evaluate):
    assert evaluate(content="\ufeff" + TEXT.replace("\n", "\r\n"))[:2] == (0, evaluate()[1])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", [], "is empty"),
        ("t5", [], "too short"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (TEXT.encode("utf-16-le"), [], "NUL bytes"),
        (TEXT, ["--context", 129], "holds 128"),
        (TEXT, ["--group-size", 32], "only together with a scheme"),
        (TEXT, ["--quantize", "int8", "--activations", "fp8"], "more than 256 tokens"),
        (TEXT, ["--text", "absent.txt"], "absent.txt"),
    ],
    ids=range(8),
)
def test_bad_input_is_named(evaluate, content, options, message):
    code, out, err = evaluate(*options, content=content)
    assert (code, out) == (1, "") and message in err


def trained_tokenizer(splitter, corpus):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator([corpus], trainers.BpeTrainer(vocab_size=60, special_tokens=["<s>"]))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def test_another_vocabulary_is_refused(evaluate, tmp_path):
    other = write_dense_model(tmp_path / "other")
    trained_tokenizer(pre_tokenizers.Metaspace(), TEXT).save_pretrained(other)
    code, _, err = evaluate("--against", other)
    assert code == 1 and "different vocabularies" in err


def test_each_window_starts_with_the_opening_token(evaluate, tmp_path):
    folder = write_dense_model(tmp_path / "model")
    trained_tokenizer(pre_tokenizers.Metaspace(), TEXT).save_pretrained(folder)
    assert json.loads(evaluate("--context", 8, "--max-tokens", 30, "--json", model=folder)[1])["tokens"] == 30


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace()], ids=["bytes", "pieces"])
@pytest.mark.parametrize("size", [300, 1024, 2500, 10**6])
def test_pieces_give_the_tokens_of_the_whole_text(splitter, size):
    whole = "".join(random.Random(0).choices(["ab", "c", " ", " ", "\n", "é", "𝄞", "<s>"], k=6000))
    tokenizer = trained_tokenizer(splitter, whole.replace("<s>", "< s >"))
    pieces = (whole[start : start + size] for start in range(0, len(whole), size))
    ids = [token.id for token in text.tokenize(pieces, tokenizer)]
    assert ids == tokenizer(whole, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    assert tokenizer.bos_token_id not in ids
