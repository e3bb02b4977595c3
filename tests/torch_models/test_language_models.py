"""A token learns the label that the model's own loss gives it."""

import copy

import peft
import pytest
import torch
import transformers
from numpy.testing import assert_array_equal
from torch import nn
from torch.utils.data import TensorDataset

from skboost._torch import training
from skboost._torch.loaders import as_loader
from skboost.nn import boost_model, extract_features

COUNTING = 2 + (torch.arange(30)[:, None] + torch.arange(5)) % 7
SHARED = {"vocab_size": 9, "tie_word_embeddings": False, "pad_token_id": 0}
SHARED |= {"bos_token_id": 1, "eos_token_id": 1}
SIZES = SHARED | {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
BART = SHARED | {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_start_token_id": 1}


def gpt2(**settings):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **settings))


def bart(kind=transformers.BartForConditionalGeneration):
    return kind(transformers.BartConfig(**BART, init_std=0.2))


def bert():
    config = transformers.BertConfig(**SIZES, intermediate_size=8)
    return transformers.BertForMaskedLM(config)


def with_adapter():
    config = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


@pytest.mark.parametrize(
    ("build", "shifts"),
    [
        (gpt2, True),
        (with_adapter, True),
        (lambda: nn.DataParallel(gpt2().bfloat16()), True),
        (bert, False),
        (bart, False),
        (lambda: bart(transformers.BartForCausalLM), False),  # despite its name
    ],
)
def test_labels_are_shifted_where_the_models_loss_does(build, shifts):
    with torch.inference_mode():
        _, labels = extract_features(build(), ({"input_ids": COUNTING}, COUNTING))
    assert_array_equal(labels, COUNTING[:, shifts * 1 :].flatten())


def test_padding_is_no_label_and_shifted_labels_stay():
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
    inputs = {"input_ids": COUNTING[:2] * mask, "attention_mask": mask}
    _, labels = extract_features(gpt2(), (inputs, inputs["input_ids"]))
    assert labels.tolist() == [3, 4, 6, 7]
    _, labels = extract_features(gpt2(), (COUNTING[:, :-1], COUNTING[:, 1:]))
    assert_array_equal(labels, COUNTING[:, 1:].flatten())


@pytest.mark.parametrize(
    ("build", "targets"), [(gpt2, COUNTING), (bart, COUNTING[:, 1:4].contiguous())]
)
def test_a_patch_lowers_the_models_own_loss(build, targets):
    torch.manual_seed(0)
    model, inputs = (
        build().eval(),
        {"input_ids": COUNTING, "attention_mask": COUNTING > 0},
    )
    old = {key: value[:1] for key, value in inputs.items()}, targets[:1].flip(1)
    patched, _ = boost_model(model, old, (inputs, targets))
    before, after = (m(**inputs, labels=targets).loss for m in (model, patched))
    assert after < 0.7 * before
    kept = (m(**old[0], labels=old[1]).logits for m in (model, patched))
    torch.testing.assert_close(*kept, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:Could not find a config", "ignore:Position ids")
def test_a_prompt_tuned_model_is_patched_and_saves_the_patch(tmp_path):
    torch.manual_seed(0)
    base = gpt2().eval()
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    new = {"input_ids": COUNTING, "attention_mask": torch.ones_like(COUNTING)}
    old = {key: value[:1].flip(1) for key, value in new.items()}
    _, labels = extract_features(model, (new, COUNTING))
    assert_array_equal(labels, COUNTING[:, 1:].flatten())

    boost_model(model, (old, None), (new, COUNTING))[0].save_pretrained(tmp_path)
    served = peft.PeftModel.from_pretrained(base, tmp_path)
    assert served(**new, labels=COUNTING).loss < model(**new, labels=COUNTING).loss
    right = served(**new).logits.argmax(dim=2)[:, 2:-1] == COUNTING[:, 1:]
    assert right.float().mean() > 0.8
    kept = (m(**old).logits for m in (model, served))
    torch.testing.assert_close(*kept, atol=1e-4, rtol=0)


def test_tied_embeddings_stay_tied_through_a_save_and_reload(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MOST_CHECKS", 2)
    torch.manual_seed(0)
    config = transformers.GPT2Config(**SIZES | {"tie_word_embeddings": True})
    model, old = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 0]])
    new = torch.cat([torch.randint(2, 9, (30, 2)), COUNTING], dim=1)
    boost_model(model, (old, None), (new, new))[0].save_pretrained(tmp_path)
    served = type(model).from_pretrained(tmp_path)
    assert served.lm_head.weight is served.transformer.wte.weight
    assert served(new, labels=new).loss < 0.95 * model(new, labels=new).loss
    assert torch.equal(*(m(old).logits.argmax(dim=2) for m in (model, served)))


def test_what_the_model_cannot_tell_is_said():
    with pytest.raises(ValueError, match="labels or decoder_input_ids"):
        extract_features(bart(), ({"input_ids": COUNTING}, None))
    plain = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    with pytest.raises(ValueError, match="repeat its input"):
        extract_features(plain, (COUNTING, COUNTING))


def test_a_loaders_generator_is_on_the_default_device(monkeypatch):
    monkeypatch.setattr(torch, "get_default_device", lambda: torch.device("cuda:1"))
    monkeypatch.setattr(torch, "Generator", lambda device="cpu": str(device))
    assert as_loader(TensorDataset(COUNTING)).generator == "cuda:1"
