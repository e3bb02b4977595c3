"""Pretrained networks cut before their last stage, whose inputs are computed once.

No method changes the earlier stages, so this saves time and alters no result.

The sentences are the product reviews of Hu and Liu (2004), as rated by the people whom
Hutto and Gilbert (2014) asked.
"""

import os
from pathlib import Path

import numpy as np
import torch
import transformers
from sklearn.datasets import get_data_home
from sklearn.linear_model import LogisticRegression
from torch import nn

from benchmarks._common.fashion import load_images
from skboost.nn import extract_features

SIDE = 32
MOST_WORDS, N_TOKENS = 14, 24
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SHIFTS = {
    "plain": lambda images: images,
    "turned": lambda images: np.rot90(images, axes=(1, 2)),
    "noisy": lambda images: np.clip(
        images + np.random.default_rng(0).normal(0, 50, images.shape), 0, 255
    ),
}


def cached(name, compute):
    path = Path(get_data_home(), "skboost", f"{name}.pt")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        torch.save(compute(), path)
    return torch.load(path)


def pixels(images):
    grey = torch.tensor(np.float32(images)[:, None].copy()) / 255
    grey = nn.functional.interpolate(grey, size=SIDE, mode="bilinear")
    return ((grey - 0.45) / 0.226).expand(-1, 3, -1, -1)


def resnet():
    """Return ResNet-18's first three stages, and its last with a blank head."""
    model = transformers.ResNetModel.from_pretrained("microsoft/resnet-18").eval()
    *early, last = model.encoder.stages
    tail = nn.Sequential(last, model.pooler, nn.Flatten(), nn.Linear(512, 10))
    return nn.Sequential(model.embedder, *early).eval(), tail.eval()


@torch.no_grad()
def image_inputs(front, images):
    return torch.cat([front(batch) for batch in pixels(images).split(100)])


def shifted_images(shift):
    """Return 5,000 plain images or 1,600 others, as the last stage's inputs."""
    part, size = ("train", 5000) if shift == "plain" else ("t10k", 1600)
    images, labels = (array[:size] for array in load_images(part))
    inputs = cached(
        f"stage-3-{shift}", lambda: image_inputs(resnet()[0], SHIFTS[shift](images))
    )
    return inputs, torch.tensor(labels).long()


def fit_head(model, X, y):
    """Give the model's last layer the weights of a logistic regression."""
    head = LogisticRegression(C=0.01, max_iter=1000).fit(
        *extract_features(model, (X, y))
    )
    weights = {"weight": head.coef_, "bias": head.intercept_}
    model[-1].load_state_dict({k: torch.tensor(v) for k, v in weights.items()})
    return model


def sentences():
    """Return short sentences with a clear rating, and whether that is positive."""
    if "RATED_SENTENCES" not in os.environ:
        raise SystemExit(
            "Set RATED_SENTENCES to amazonReviewSnippets_GroundTruth.txt, which is in "
            "additional_resources/ of vaderSentiment's source distribution."
        )
    lines = Path(os.environ["RATED_SENTENCES"]).read_text("latin-1").splitlines()
    ratings = {text: float(mean) for _, mean, text in (x.split("\t") for x in lines)}
    texts = [
        text
        for text, rating in ratings.items()
        if abs(rating) >= 0.5 and len(text.split()) <= MOST_WORDS
    ]
    return texts, torch.tensor([ratings[text] > 0 for text in texts]).long()


class SentimentTail(nn.Module):
    """DistilBERT's last block and its head; ``inputs`` runs the five before."""

    def __init__(self):
        super().__init__()
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            SENTIMENT
        )
        self.block = model.distilbert.transformer.layer[-1]
        self.head = nn.Sequential(model.pre_classifier, nn.ReLU(), model.classifier)
        self.eval()

    def forward(self, hidden, real):
        longest = real.sum(dim=1).max()
        mask = real[:, None, None, :longest].bool()
        return self.head(self.block(hidden[:, :longest], mask)[:, 0])


class SentimentFront:
    def __init__(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)
        self.model = transformers.AutoModel.from_pretrained(SENTIMENT).eval()
        del self.model.transformer.layer[-1]

    @torch.no_grad()
    def __call__(self, texts):
        hidden = torch.zeros(len(texts), N_TOKENS, 768)
        real = torch.zeros(len(texts), N_TOKENS, dtype=int)
        for rows in torch.tensor(list(map(len, texts))).argsort().split(32):
            tokens = self.tokenizer(
                [texts[row] for row in rows],
                padding=True,
                truncation=True,
                max_length=N_TOKENS,
                return_tensors="pt",
            )
            mask = tokens["attention_mask"]
            states = self.model(tokens["input_ids"], mask).last_hidden_state
            hidden[rows, : mask.shape[1]], real[rows, : mask.shape[1]] = states, mask
        return {"hidden": hidden, "real": real}
